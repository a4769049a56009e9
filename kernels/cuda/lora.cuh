/* The LoRA of one call of a linear.
 *
 * Its small matrices are first packed into scratch memory, with the rank padded and the adapted
 * parts side by side. So any rank and any stride reach the tensor cores, and the products that read
 * x read it once for all the parts. */
#pragma once

#include "kernels/cuda/addends.cuh"
#include "kernels/cuda/moves.cuh"
#include "kernels/cuda/scratch.cuh"

namespace nb
{

/* R is the padded rank times the number of adapted parts, and O counts only those parts. */
struct lora_scratch {
    nb_tensor a_transposed; /* [I, R] */
    nb_tensor b;            /* [O, padded rank] */
    nb_tensor u, du;        /* [T, R] */
    nb_tensor a_gradient;   /* fp32 [R, I] */
    nb_tensor b_gradient;   /* fp32, as b */
    nb_tensor dropped;      /* [a chunk of T, I]: dropout(x) */
};

class lora
{
  public:
    /* Counts the scratch memory of the largest one within the limits. */
    static void take_most(arena &scratch, const nb_kernel_limits &limits);

    lora(nb_stream *s, arena &scratch, const nb_linear &linear, const nb_dropout &dropout,
         nb_tensor x);

    bool is_present() const
    {
        return adapted_count_ > 0;
    }

    /* Makes u. */
    void forward(nb_tensor u) const;
    /* After forward: what the LoRA adds to the output of part `index`. */
    addends output_addends(int index) const;

    /* Makes each adapted part's a_gradient and b_gradient. */
    void backward(nb_tensor dy, nb_tensor u) const;
    /* After backward: what the LoRA adds to dx. */
    addends input_gradient_addends() const;

  private:
    struct adapted_part {
        const nb_linear_part *part;
        int index;            /* in the linear */
        int64_t first_output; /* its columns of y */
        int64_t first_rank;   /* its place within R */
        int64_t first_b_row;  /* its place within O */
    };

    nb_tensor ranks_of(nb_tensor packed, const adapted_part &p) const;
    nb_tensor b_rows_of(nb_tensor packed, const adapted_part &p) const;
    nb_tensor kept_u_of(nb_tensor u, const adapted_part &p) const;
    rearrangements packing_of_weights() const;
    template <class Use> void for_each_input(Use use) const;

    nb_stream *s_;
    nb_dropout dropout_;
    nb_tensor x_;
    float scale_, kept_scale_;
    int64_t rank_ = 0, padded_rank_ = 0;
    adapted_part adapted_[NB_MAX_LINEAR_PARTS] = {};
    int adapted_count_ = 0;
    lora_scratch t_ = {};
};

} // namespace nb
