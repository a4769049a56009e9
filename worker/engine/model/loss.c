/* The head and the loss, for each prediction i:
 *
 *     losses[i] = -log softmax(Head(n[i]))[labels[i]]
 *     dn[i]     = gradient_scale weights[i] d losses[i] / d n[i]
 *
 * It takes a chunk at a time: with a large vocabulary, all the logits at once would outweigh every
 * other activation. */
#include "engine/model/loss.h"

#include "engine/model/trained_head.h"

static const nb_tensor absent;

/* Some of the predictions, from the `first` on. */
typedef struct {
    int64_t first;
    nb_tensor x, dx, labels, losses;
    nb_tensor weights; /* or absent */
} chunk;

static void take_frozen(const nb_pass *p, const chunk *c, float gradient_scale)
{
    p->kernels->head_loss(p->stream, c->losses, c->dx, c->x, &p->weights->head, c->labels,
                          gradient_scale, p->workload->config.logit_cap);
    /* A row of dx is the gradient of that row's loss alone, so it can be weighted here. */
    if (c->weights.data)
        p->kernels->scale_rows(p->stream, c->dx, c->weights);
}

static void take_trained(const nb_pass *p, const chunk *c, float gradient_scale)
{
    const nb_head_memory *head = &p->memory->head;
    nb_tensor d_logits = p->training ? nb_tensor_rows(head->d_logits, 0, c->x.rows) : absent;
    nb_trained_head_forward(p, c->x, c->first);
    p->kernels->cross_entropy(p->stream, c->losses, d_logits,
                              nb_tensor_rows(head->logits, 0, c->x.rows),
                              nb_vocab_size(p->workload), c->labels, c->weights, gradient_scale,
                              p->workload->config.logit_cap);
    if (p->training)
        nb_trained_head_backward(p, c->dx, c->x, c->first);
}

/* The chunks add to these, and so do the tokens that are inputs. */
static void clear_gradients(const nb_pass *p)
{
    const int32_t stages[] = {NB_EMBEDDING_STAGE, nb_head_stage(&p->workload->config)};
    for (size_t i = 0; i < NB_COUNT(stages); i++)
        if (nb_span_of(p->workload, stages[i]).count > 0)
            p->kernels->zero(p->stream, p->memory->stages[stages[i]].gradient);
}

void nb_head_loss(const nb_pass *p, float gradient_scale)
{
    const nb_memory_plan *memory = p->memory;
    if (p->training)
        clear_gradients(p);

    const int64_t chunk_rows = nb_loss_chunk_rows(p->workload, p->kernels);
    for (int64_t first = 0; first < p->prediction_count; first += chunk_rows) {
        if (p->hooks && !p->hooks->before_loss_chunk(p->hooks->context))
            break;
        int64_t count = NB_MIN(p->prediction_count - first, chunk_rows);
        const chunk c = {
            .first = first,
            .x = nb_tensor_rows(memory->n, first, count),
            .dx = p->training ? nb_tensor_rows(memory->dn, first, count) : absent,
            .labels = nb_tensor_cols(memory->inputs.labels, first, count),
            .losses = nb_tensor_cols(memory->losses, first, count),
            .weights =
                p->is_weighted ? nb_tensor_cols(memory->inputs.loss_weights, first, count) : absent,
        };
        if (nb_trains_head(p->workload))
            take_trained(p, &c, gradient_scale);
        else
            take_frozen(p, &c, gradient_scale);
    }
}

void nb_head_weigh_rows(const nb_pass *p)
{
    p->kernels->scale_rows(p->stream, nb_tensor_rows(p->memory->dn, 0, p->prediction_count),
                           nb_tensor_cols(p->memory->inputs.loss_weights, 0, p->prediction_count));
}

void nb_head_draw(const nb_pass *p, const nb_sampling *sampling)
{
    const nb_kernels *op = p->kernels;
    const nb_memory_plan *memory = p->memory;
    const int32_t count = p->prediction_count, vocab_size = nb_vocab_size(p->workload);
    const nb_sampler sampler = {p->workload->config.logit_cap, (float)sampling->temperature,
                                sampling->top_k, (float)sampling->top_p};
    const nb_linear head = {.parts = {{.weight = p->weights->head}}, .part_count = 1};
    nb_tensor x = nb_tensor_rows(memory->n, 0, count);
    nb_tensor logits = nb_tensor_rows(memory->head.logits, 0, count);
    nb_tensor labels = nb_tensor_cols(memory->inputs.labels, 0, count);

    if (nb_trains_head(p->workload))
        nb_trained_head_forward(p, x, 0);
    else
        op->linear(p->stream, nb_tensor_cols(logits, 0, vocab_size), absent, x, absent, &head,
                   &(nb_dropout){0});
    op->sample(p->stream, labels, logits, vocab_size,
               nb_tensor_cols(memory->inputs.uniforms, 0, count), &sampler);
    op->cross_entropy(p->stream, nb_tensor_cols(memory->losses, 0, count), absent, logits,
                      vocab_size, labels, absent, 1, sampler.cap);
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
    if (nb_trains_head(cases->workload))
        nb_trained_head_add_cases(cases);
    if (cases->workload->purpose == NB_GENERATE) {
        nb_add_case(cases, (nb_case){"the job's draws", nb_case_sample, .tokens = 2,
                                     .vocab_size = m->vocab_size});
        nb_add_case(cases, (nb_case){"the job's loss of its draws", nb_case_cross_entropy,
                                     .tokens = 2, .vocab_size = m->vocab_size, .amplitude = 9,
                                     .logit_cap = m->logit_cap, .skips_dx = true});
    }
    nb_add_case(cases, (nb_case){"the job's scaling", nb_case_scaling, .tokens = NB_FEW_TOKENS,
                                 .width = m->hidden_size});
}
