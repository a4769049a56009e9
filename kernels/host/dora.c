#include "kernels/dora.h"

#include "base/macros.h"

static const nb_tensor absent;
static const nb_dropout no_dropout;

bool nb_has_dora(const nb_linear *linear)
{
    for (int p = 0; p < linear->part_count; p++)
        if (linear->parts[p].dora.scales.data)
            return true;
    return false;
}

/* z starts on a whole vector of a GPU. */
int64_t nb_dora_kept_cols(int64_t rank_count, int64_t output_count)
{
    return NB_ROUND_UP(rank_count, 8) + output_count;
}

static nb_tensor ranks_in(nb_tensor u, const nb_linear *linear)
{
    return nb_tensor_cols(u, 0, (int64_t)linear->part_count * nb_sizes_of_linear(linear).rank);
}

static nb_tensor z_in(nb_tensor u, const nb_linear *linear)
{
    int64_t count = nb_sizes_of_linear(linear).output_count;
    return nb_tensor_cols(u, u.cols - count, count);
}

/* Part p's columns of a tensor [T, sum of O], which may be absent. */
static nb_tensor outputs_of(nb_tensor t, const nb_linear *linear, int p)
{
    int64_t first = 0;
    for (int before = 0; before < p; before++)
        first += linear->parts[before].weight.rows;
    return t.data ? nb_tensor_cols(t, first, linear->parts[p].weight.rows) : t;
}

static nb_linear weight_alone(const nb_linear_part *part)
{
    return (nb_linear){.parts = {{.weight = part->weight}}, .part_count = 1};
}

static bool drops(const nb_linear_part *part, const nb_dropout *dropout)
{
    return part->dora.scales.data && dropout->probability > 0;
}

/* The table's linear multiplies W by all of x. So with dropout, the rest (x - d) W^T is made apart
 * for each part, which has a mask of its own, and `dora` takes it out of z. */
void nb_linear_forward(const nb_kernels *op, nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x,
                       nb_tensor residual, const nb_linear *linear, const nb_dropout *dropout)
{
    if (!nb_has_dora(linear)) {
        op->linear(s, y, u, x, residual, linear, dropout);
        return;
    }
    const nb_tensor z = z_in(u, linear);
    nb_linear unbiased = *linear;
    for (int p = 0; p < linear->part_count; p++)
        unbiased.parts[p].bias = (nb_weight){0};
    op->linear(s, z, ranks_in(u, linear), x, absent, &unbiased, dropout);

    for (int p = 0; p < linear->part_count; p++) {
        const nb_linear_part *part = &linear->parts[p];
        if (drops(part, dropout)) {
            const nb_linear base = weight_alone(part);
            const nb_tensor rest = nb_tensor_cols(linear->input_room, 0, x.cols);
            op->drop(s, rest, x, absent, dropout, part->dropout_site, true);
            op->linear(s, outputs_of(y, linear, p), absent, rest, absent, &base, &no_dropout);
        }
        op->dora(s, outputs_of(y, linear, p), outputs_of(z, linear, p),
                 outputs_of(residual, linear, p), part, drops(part, dropout));
    }
}

void nb_linear_backward(const nb_kernels *op, nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                        nb_tensor u, const nb_linear *linear, const nb_dropout *dropout)
{
    if (!nb_has_dora(linear)) {
        op->linear_backward(s, dx, dy, x, u, linear, dropout);
        return;
    }
    const nb_tensor dz = z_in(u, linear);
    const nb_tensor d_rest = dx.data && dropout->probability > 0 ? linear->output_room : absent;
    for (int p = 0; p < linear->part_count; p++) {
        const nb_dora *dora = &linear->parts[p].dora;
        const nb_tensor own_dz = outputs_of(dz, linear, p), own_dy = outputs_of(dy, linear, p);
        if (dora->scales.data) {
            op->zero(s, dora->gradient);
            op->dora_backward(s, own_dz, outputs_of(d_rest, linear, p), own_dy, own_dz, dora);
        } else {
            op->copy(s, own_dz, own_dy);
        }
    }
    op->linear_backward(s, dx, dz, x, ranks_in(u, linear), linear, dropout);

    for (int p = 0; dx.data && p < linear->part_count; p++) {
        const nb_linear_part *part = &linear->parts[p];
        if (!drops(part, dropout))
            continue;
        const nb_linear base = weight_alone(part);
        const nb_tensor through = nb_tensor_cols(linear->input_room, 0, x.cols);
        op->linear_backward(s, through, outputs_of(d_rest, linear, p), x, absent, &base,
                            &no_dropout);
        op->drop(s, dx, through, dx, dropout, part->dropout_site, true);
    }
}

/* B A is as large as W, so it is never made. With s for lora_scale, and for each row:
 *
 *     |W + s B A|^2 = |W|^2 + 2 s B (A W^T + s/2 A A^T B^T) */
void nb_dora_refresh(const nb_kernels *op, nb_stream *s, const nb_linear_part *part,
                     float lora_scale, const nb_dora_room *room)
{
    const nb_linear base = weight_alone(part);
    const nb_tensor products = nb_tensor_cols(room->products, 0, part->weight.rows);
    const nb_tensor gram = nb_tensor_cols(room->gram, 0, part->a.rows);
    op->linear(s, products, absent, part->a, absent, &base, &no_dropout);
    op->zero(s, room->gram);
    op->multiply(s, gram, false, (nb_operand){part->a, false}, (nb_operand){part->a, true});
    op->scale(s, room->gram, lora_scale / 2);
    op->multiply(s, products, true, (nb_operand){gram, false}, (nb_operand){part->b, true});
    op->dora_scales(s, part, products, 2 * lora_scale);
}
