/* The head and the loss, for each target i, which the row r before it predicts:
 *
 *     losses[i] = -log softmax(Head(n[r]))[labels[i]]
 *     dn[r]     = gradient_scale weights[i] d losses[i] / d n[r]
 *
 * Only those rows reach the head, and a chunk at a time: with a large vocabulary, all the logits at
 * once would outweigh every other activation. */
#include "engine/model/loss.h"

static const nb_tensor absent;

void nb_head_loss(const nb_pass *p, float gradient_scale)
{
    const nb_kernels *op = p->kernels;
    const nb_memory_plan *memory = p->memory;
    nb_tensor n = nb_pass_rows(p, memory->n);
    nb_tensor dn = p->training ? nb_pass_rows(p, memory->dn) : absent;
    if (p->training)
        op->zero(p->stream, dn);

    for (int64_t first = 0; first < p->target_count; first += op->loss_chunk_rows) {
        if (p->hooks && !p->hooks->before_loss_chunk(p->hooks->context))
            break;
        int64_t count = NB_MIN(p->target_count - first, op->loss_chunk_rows);
        nb_tensor rows = nb_tensor_cols(memory->inputs.target_rows, first, count);
        nb_tensor labels = nb_tensor_cols(memory->inputs.labels, first, count);
        nb_tensor losses = nb_tensor_cols(memory->losses, first, count);
        nb_tensor x = nb_tensor_rows(memory->targets, 0, count);
        nb_tensor dx = p->training ? nb_tensor_rows(memory->d_targets, 0, count) : absent;

        op->gather_rows(p->stream, x, n, rows);
        op->head_loss(p->stream, losses, dx, x, &p->weights->head, labels, gradient_scale,
                      p->workload->config.logit_cap);
        /* A row of dx is the gradient of that row's loss alone, so it can be weighted here. */
        if (p->is_weighted)
            op->scale_rows(p->stream, dx,
                           nb_tensor_cols(memory->inputs.target_weights, first, count));
        if (p->training)
            op->scatter_rows(p->stream, dn, dx, rows);
    }
}

void nb_head_weigh_rows(const nb_pass *p)
{
    p->kernels->scale_rows(p->stream, nb_pass_rows(p, p->memory->dn),
                           nb_pass_values(p, p->memory->inputs.target_weights));
}

void nb_head_next_logits(const nb_pass *p)
{
    nb_linear head = {.parts = {{.weight = p->weights->head}}, .part_count = 1};
    nb_tensor last = nb_tensor_rows(p->memory->n, p->token_count - 1, 1);
    p->kernels->linear(p->stream, p->memory->logits, absent, last, absent, &head, &(nb_dropout){0});
}

/* A real head has a gigabyte of values, so each of its two sides is checked on its own. */
void nb_head_add_cases(nb_job_cases *cases)
{
    const nb_model_config *m = &cases->workload->config;
    nb_add_case(cases,
                (nb_case){"the job's loss, at its width", nb_case_head_loss,
                          .tokens = NB_FEW_TOKENS, .width = m->hidden_size,
                          .vocab_size = NB_FEW_WORDS, .format = NB_WEIGHT_BF16, .amplitude = 0.2F});
    nb_add_case(cases, (nb_case){"the job's loss, over its vocabulary", nb_case_head_loss,
                                 .tokens = NB_FEW_TOKENS, .width = NB_NARROW_WIDTH,
                                 .vocab_size = m->vocab_size, .format = NB_WEIGHT_BF16,
                                 .logit_cap = m->logit_cap});
    nb_add_case(cases, (nb_case){"the job's scaling", nb_case_scaling, .tokens = NB_FEW_TOKENS,
                                 .width = m->hidden_size});
}
