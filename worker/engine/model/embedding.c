/* With E for the base's embedding, in which each trained token has the adapter's row:
 *
 *     x[t] = embedding_scale E[tokens[t]]
 */
#include "engine/model/embedding.h"

static const nb_parameter *trained_rows(const nb_pass *p)
{
    return nb_find_parameter(&p->workload->parameters, NB_EMBEDDING_STAGE, NB_EMBED_TOKENS,
                             NB_TOKEN_ROWS);
}

void nb_embedding_forward(const nb_pass *p)
{
    const nb_kernels *op = p->kernels;
    const nb_input_tensors *inputs = &p->memory->inputs;
    nb_tensor x = nb_pass_rows(p, nb_layer_input(p->memory, 0));

    op->embed(p->stream, x, &p->weights->embedding, nb_pass_values(p, p->embedding_rows));
    if (p->trained_count > 0) {
        nb_tensor rows = nb_tensor_rows(p->memory->n, 0, p->trained_count);
        op->gather_rows(p->stream, rows, nb_bind_values(p, trained_rows(p)),
                        nb_tensor_cols(inputs->trained_rows, 0, rows.rows));
        op->scatter_rows(p->stream, x, rows, nb_tensor_cols(inputs->trained_places, 0, rows.rows));
    }
    nb_pass_scale(p, x, p->workload->config.embedding_scale);
}

void nb_embedding_backward(const nb_pass *p, nb_tensor d)
{
    if (p->learning_count == 0)
        return;
    const nb_kernels *op = p->kernels;
    const nb_input_tensors *inputs = &p->memory->inputs;
    nb_tensor d_rows = nb_tensor_rows(p->memory->n, 0, p->learning_count);

    op->gather_rows(p->stream, d_rows, d, nb_tensor_cols(inputs->trained_places, 0, d_rows.rows));
    nb_pass_scale(p, d_rows, p->workload->config.embedding_scale);
    op->add_to_rows(p->stream, nb_bind_gradient(p, trained_rows(p)), d_rows,
                    nb_tensor_cols(inputs->trained_rows, 0, d_rows.rows));
}

void nb_embedding_add_cases(nb_job_cases *cases)
{
    const nb_lora *lora = &cases->workload->lora;
    int64_t width = cases->workload->config.hidden_size;
    nb_add_case(cases,
                (nb_case){"the job's embedding", nb_case_moves, .tokens = NB_FEW_TOKENS,
                          .width = width, .vocab_size = NB_FEW_WORDS, .format = NB_WEIGHT_BF16});
    if (lora->embedding_tokens.count + lora->head_tokens.count > 0)
        nb_add_case(cases, (nb_case){"the job's trained tokens", nb_case_token_rows,
                                     .tokens = NB_FEW_TOKENS, .width = width});
}
