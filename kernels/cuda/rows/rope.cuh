/* RoPE and the norm of each head. A thread holds eight pairs: a vector from the first half of the R
 * values that turn, and the one that faces it in the second. The values from R on are paired in the
 * same way, but only the norm changes them. So d / 16 adjacent lanes hold a head. */
#pragma once

#include "kernels/cuda/primitives/tile.cuh"

namespace nb
{

struct pairs {
    float8 a, b;
};

constexpr int LANE_VALUES = 2 * VECTOR_VALUES;

/* The lanes that a head is given. Its sums need a power of two, so the last may be spare. */
__host__ __device__ constexpr int head_lanes(int head_size)
{
    return power_of_two_from(head_size / LANE_VALUES);
}

/* Fails the stream unless a warp's lanes can hold these heads so. */
bool require_rope(nb_stream *s, const nb_rope &rope);

/* This thread's part of a token's heads. */
class head_slice
{
  public:
    /* Shuffles need every lane, so a spare lane, or one that is not inside, repeats a slice and
     * writes nothing. head_size is rope's, and is apart so that it can be a constant. */
    __device__ head_slice(const nb_rope &rope, int head_size, int64_t row, int head, int lane,
                          bool is_inside)
        : row_(row), head_size_(head_size), head_col_(head * head_size),
          is_spare_(lane >= head_size / LANE_VALUES), is_inside_(is_inside && !is_spare_),
          is_query_(head < rope.head_count)
    {
        int pair = is_spare_ ? 0 : lane * VECTOR_VALUES;
        int turning_pairs = static_cast<int>(rope.rotations.cols) / 2;
        turns_ = pair < turning_pairs;
        a_ = pair + (turns_ ? 0 : turning_pairs);
        b_ = pair + (turns_ ? turning_pairs : head_size / 2);
    }

    template <class T> __device__ pairs read_head(const T *head) const
    {
        return {load(head + a_), load(head + b_)};
    }

    __device__ pairs read(const nb_tensor &x) const
    {
        return read_head(at<bf16>(x, row_, head_col_));
    }

    template <class Shared> __device__ pairs read_shared(Shared heads, int row) const
    {
        return {load(heads.at(row, a_)), load(heads.at(row, b_))};
    }

    /* Whether or not it is inside. */
    template <class Shared>
    __device__ void write_shared(Shared heads, int row, const pairs &p) const
    {
        if (!is_spare_) {
            *reinterpret_cast<uint4 *>(heads.at(row, a_)) = narrow(p.a);
            *reinterpret_cast<uint4 *>(heads.at(row, b_)) = narrow(p.b);
        }
    }

    __device__ void write(const nb_tensor &y, const pairs &p) const
    {
        if (is_inside_) {
            store(at<bf16>(y, row_, head_col_ + a_), p.a);
            store(at<bf16>(y, row_, head_col_ + b_), p.b);
        }
    }

    /* The cosines, then the sines, if its pairs turn. */
    __device__ pairs rotation(const nb_rope &rope) const
    {
        if (!turns_)
            return {};
        return read_head(at<float>(rope.rotations, *at<int32_t>(rope.positions, 0, row_), 0));
    }

    /* A direction of -1 turns back, which is also the gradient. */
    __device__ pairs rotate(const pairs &x, const pairs &rotation, float direction) const
    {
        if (!turns_)
            return x;
        pairs y;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            float cosine = rotation.a[i], sine = direction * rotation.b[i];
            y.a[i] = x.a[i] * cosine - x.b[i] * sine;
            y.b[i] = x.b[i] * cosine + x.a[i] * sine;
        }
        return y;
    }

    __device__ pairs norm_weights(const nb_rope &rope) const
    {
        nb_weight w = rope.q_norm;
        w.format = is_query_ ? w.format : rope.k_norm.format;
        w.values = is_query_ ? w.values : rope.k_norm.values;
        return {load(w, a_), load(w, b_)};
    }

    /* Of x * y, over the whole head. */
    __device__ float mean_product(const pairs &x, const pairs &y) const
    {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            sum += x.a[i] * y.a[i] + x.b[i] * y.b[i];
        sum = lane_reduce(sum_of(), is_spare_ ? 0 : sum, head_lanes(head_size_));
        return sum / static_cast<float>(head_size_);
    }

    __device__ bool is_inside() const
    {
        return is_inside_;
    }

  private:
    int64_t row_;
    int head_size_, head_col_;
    int a_, b_; /* the columns of its two vectors, within the head */
    bool is_spare_, is_inside_, is_query_, turns_;
};

__device__ __forceinline__ pairs times(pairs x, const pairs &w, float scale)
{
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        x.a[i] *= w.a[i] * scale;
        x.b[i] *= w.b[i] * scale;
    }
    return x;
}

__device__ __forceinline__ pairs rope_of(const head_slice &slice, const nb_tensor &x,
                                         const nb_rope &rope)
{
    pairs xs = slice.read(x), rotation = slice.rotation(rope);
    if (rope.q_norm.format)
        xs =
            times(xs, slice.norm_weights(rope), rsqrtf(slice.mean_product(xs, xs) + rope.norm_eps));
    return slice.rotate(xs, rotation, 1);
}

/* The gradient of rope's x, from that of its y. */
__device__ __forceinline__ pairs rope_gradient(const head_slice &slice, pairs g, const nb_tensor &x,
                                               const nb_rope &rope)
{
    g = slice.rotate(g, slice.rotation(rope), -1);
    if (rope.q_norm.format) {
        pairs xs = slice.read(x);
        float scale = rsqrtf(slice.mean_product(xs, xs) + rope.norm_eps);
        g = times(g, slice.norm_weights(rope), scale);
        float along_x = slice.mean_product(g, xs) * scale * scale;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            g.a[i] -= xs.a[i] * along_x;
            g.b[i] -= xs.b[i] * along_x;
        }
    }
    return g;
}

/* For tensors that hold only the keys' heads. */
inline nb_rope rope_of_keys(nb_rope rope)
{
    rope.head_count = 0;
    return rope;
}

} // namespace nb
