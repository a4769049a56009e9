/* Heads change places without any other memory: a thread owns one vector of each of a row's heads,
 * and moves those around each cycle of the permutation. */
#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

constexpr int ZIP_THREADS = 128;

struct permutation {
    int pair_count;
    bool unzips;

    /* The place whose head goes to `place`. */
    __device__ int source_of(int place) const
    {
        if (unzips)
            return place < pair_count ? 2 * place + 1 : 2 * (place - pair_count);
        return place / 2 + (place % 2 ? 0 : pair_count);
    }
    __device__ bool is_first_of_its_cycle(int place) const
    {
        int other = source_of(place);
        while (other > place)
            other = source_of(other);
        return other == place;
    }
};

__global__ void zip_kernel(nb_tensor x, int head_size, permutation order)
{
    const int64_t thread = int64_t{blockIdx.x} * ZIP_THREADS + threadIdx.x;
    const int head_vectors = head_size / VECTOR_VALUES;
    if (thread >= x.rows * head_vectors)
        return;
    bf16 *own = at<bf16>(x, thread / head_vectors, thread % head_vectors * VECTOR_VALUES);
    auto in_head = [&](int place) { return own + int64_t{place} * head_size; };
    for (int first = 0; first < 2 * order.pair_count; first++) {
        if (!order.is_first_of_its_cycle(first))
            continue;
        const uint4 displaced = load_bits(in_head(first));
        int place = first;
        for (; order.source_of(place) != first; place = order.source_of(place))
            store_bits(in_head(place), load_bits(in_head(order.source_of(place))));
        store_bits(in_head(place), displaced);
    }
}

void enqueue_zip(nb_stream *s, const char *name, nb_tensor x, int32_t head_size, bool unzips)
{
    const int64_t thread_count = x.rows * (head_size / VECTOR_VALUES);
    if (require_vectors(s, name, {nb_tensor_cols(x, 0, head_size)}))
        enqueue(s, name, zip_kernel, {grid_of(NB_CEIL_DIV(thread_count, ZIP_THREADS)), ZIP_THREADS},
                x, head_size, permutation{static_cast<int>(x.cols / head_size / 2), unzips});
}

} // namespace

void unzip_heads(nb_stream *s, nb_tensor x, int32_t head_size)
{
    enqueue_zip(s, "unzip_heads", x, head_size, true);
}

void zip_heads(nb_stream *s, nb_tensor x, int32_t head_size)
{
    enqueue_zip(s, "zip_heads", x, head_size, false);
}

} // namespace nb
