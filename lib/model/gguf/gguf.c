#include "model/gguf/gguf.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "model/export/merger.h"
#include "model/formats/floats.h"
#include "model/gguf/tensors.h"
#include "model/shards/pack/packer.h"

typedef struct {
    nb_merger merger;
    const nb_gguf_options *options;
    const nb_gguf_architecture *architecture;
    nb_gguf_header header;
    nb_buffer modelfile;

    nb_atomic_file *file;
    size_t size_bytes, written_bytes;
} writer;

/* As nb_shard_slots, as merged. Before the base is open, a head of its own can only be foreseen. */
static int list_slots(nb_slot slots[NB_MAX_SHARD_WEIGHTS], const writer *w, int32_t stage)
{
    const nb_exporter *exporter = &w->merger.exporter;
    int count = nb_shard_slots(slots, &exporter->config, stage);
    for (int i = 0; i < count; i++)
        slots[i] = nb_merger_slot(&w->merger, &slots[i]);
    bool stores_head =
        exporter->base ? nb_exporter_stores_head(exporter) : !exporter->config.tied_embeddings;
    bool is_tied = !stores_head && !nb_merger_unties(&w->merger);
    return count - (is_tied && slots[count - 1].role == NB_ROLE_HEAD);
}

static nb_gguf_tensor tensor_of(const writer *w, const nb_slot *slot, int part)
{
    return nb_gguf_tensor_of(w->architecture, &w->merger.exporter.config, slot, part,
                             w->options->rounding);
}

static void declare_tensors(nb_gguf_header *header, const writer *w)
{
    const nb_model_config *config = &w->merger.exporter.config;
    float factors[NB_MAX_HEAD_SIZE / 2];
    int32_t factor_count = nb_gguf_rope_factors(factors, config);
    if (factor_count > 0)
        nb_gguf_add_tensor(header, NB_GGUF_ROPE_FACTORS, nb_vector_shape(factor_count), NB_AS_F32);
    for (int32_t stage = 0; stage <= nb_head_stage(config); stage++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        for (int i = 0, count = list_slots(slots, w, stage); i < count; i++) {
            for (int part = 0; part < nb_gguf_tensor_count(&slots[i]); part++) {
                nb_gguf_tensor tensor = tensor_of(w, &slots[i], part);
                nb_gguf_add_tensor(header, tensor.name.text, tensor.shape, tensor.rounding);
                nb_gguf_tensor_free(&tensor);
            }
        }
    }
}

static size_t expected_bytes(const writer *w)
{
    nb_gguf_header tensors = {0};
    declare_tensors(&tensors, w);
    size_t size_bytes = w->header.keys.size + tensors.data_bytes;
    nb_gguf_header_free(&tensors);
    return size_bytes;
}

static bool write_bytes(writer *w, const void *data, size_t size_bytes, nb_error *err)
{
    w->written_bytes += size_bytes;
    nb_progress("writing the model", (double)w->written_bytes / (double)w->size_bytes, "%s of %s",
                nb_bytes_text((double)w->written_bytes).text,
                nb_bytes_text((double)w->size_bytes).text);
    return nb_atomic_file_write(w->file, data, size_bytes, err);
}

static bool end_tensor(writer *w, nb_error *err)
{
    static const char zeros[NB_GGUF_ALIGNMENT];
    size_t padding = NB_ROUND_UP(w->written_bytes, NB_GGUF_ALIGNMENT) - w->written_bytes;
    return padding == 0 || write_bytes(w, zeros, padding, err);
}

static bool write_rows(writer *w, const nb_gguf_tensor *tensor, nb_rows rows, nb_error *err)
{
    rows.rounding = tensor->rounding;
    rows.row_order = tensor->row_order;
    rows.col_order = tensor->col_order;
    const int64_t band_rows = NB_MIN(nb_rows_per_band(&rows), tensor->row_count);
    const int64_t cols = rows.weight->cols;
    const size_t row_bytes = nb_rounded_bytes(tensor->rounding, cols);
    void *band = nb_try_alloc((size_t)band_rows, row_bytes, "writing a weight", err);
    bool ok = band != NULL;
    for (int64_t first = 0; ok && first < tensor->row_count; first += band_rows) {
        int64_t count = NB_MIN(band_rows, tensor->row_count - first);
        ok = nb_rows_compute(band, &rows, first, count, w->merger.exporter.options.thread_count,
                             err);
        float *values = band;
        for (int32_t i = 0; i < tensor->scaled_count; i++)
            values[i] *= tensor->scale;
        for (int64_t i = 0; tensor->is_decay && i < cols; i++)
            values[i] = (float)-exp((double)values[i]);
        ok = ok && write_bytes(w, band, (size_t)count * row_bytes, err);
    }
    free(band);
    return ok;
}

/* The embedding and the head are the largest weights, so they are not held whole without need. */
static bool copy_table(writer *w, const nb_slot *slot, const nb_weight_plan *plan, nb_error *err)
{
    nb_gguf_tensor piece = tensor_of(w, slot, 0);
    nb_weight weight = {.format = plan->source_format, .cols = slot->cols};
    const nb_rows rows = {slot, .weight = &weight};
    const int64_t band_rows = nb_rows_per_band(&rows);
    const size_t row_bytes = slot->cols * nb_float_size(weight.format);
    void *stored = nb_try_alloc((size_t)band_rows, row_bytes, "reading a weight", err);
    weight.values = stored;
    bool ok = stored != NULL;
    for (int64_t first = 0; ok && first < slot->rows; first += band_rows) {
        weight.rows = piece.row_count = NB_MIN(band_rows, slot->rows - first);
        ok = nb_stored_tensor_read(stored, plan->tensor, (size_t)first * row_bytes,
                                   (size_t)weight.rows * row_bytes, err) &&
             write_rows(w, &piece, rows, err);
    }
    free(stored);
    nb_gguf_tensor_free(&piece);
    return ok && end_tensor(w, err);
}

/* The weight is packed as for training, which also adds the one that some norms are stored less. */
static bool write_weight(writer *w, const nb_slot *slot, const nb_weight_plan *plan, nb_error *err)
{
    if (nb_slot_is_table(slot) && !nb_merger_changes_table(&w->merger, slot) &&
        !nb_is_quantized(plan->source_format))
        return copy_table(w, slot, plan, err);
    nb_weight weight;
    nb_weight_update update = {0};
    void *memory = nb_pack_weight(&weight, plan, w->merger.exporter.options.thread_count, err);
    bool ok = memory && nb_merger_find_update(&update, &w->merger, slot, &weight, err);
    const nb_rows rows = {slot, &weight, .update = update.a || update.rows ? &update : NULL};
    for (int part = 0; ok && part < nb_gguf_tensor_count(slot); part++) {
        nb_gguf_tensor tensor = tensor_of(w, slot, part);
        ok = write_rows(w, &tensor, rows, err) && end_tensor(w, err);
        nb_gguf_tensor_free(&tensor);
    }
    free((void *)update.rows);
    free(memory);
    return ok;
}

/* In the order of declare_tensors. */
static bool write_tensors(writer *w, nb_error *err)
{
    const nb_exporter *exporter = &w->merger.exporter;
    const nb_shard_plan *shards = exporter->base->shards;
    float factors[NB_MAX_HEAD_SIZE / 2];
    size_t factor_count = (size_t)nb_gguf_rope_factors(factors, &exporter->config);
    bool ok = write_bytes(w, factors, factor_count * sizeof *factors, err) && end_tensor(w, err);
    for (int32_t stage = 0; ok && stage <= nb_head_stage(&exporter->config); stage++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        for (int i = 0, count = list_slots(slots, w, stage); ok && i < count; i++) {
            bool is_untied = slots[i].role == NB_ROLE_HEAD && !nb_exporter_stores_head(exporter);
            const nb_weight_plan *plan =
                is_untied ? &shards[NB_EMBEDDING_STAGE].weights[0] : &shards[stage].weights[i];
            ok = write_weight(w, &slots[i], plan, err);
        }
    }
    return ok;
}

/* The staged files have then served their purpose. */
static bool describe(writer *w, nb_error *err)
{
    const nb_exporter *exporter = &w->merger.exporter;
    const nb_model_config *config = &exporter->config;
    const nb_gguf_model model = {
        .folder = nb_staging_folder(exporter->staging),
        .config_json = exporter->config_json,
        .vocab_size = nb_lora_vocab_size(&w->merger.adapter->lora, config),
        .context_length = nb_gguf_context_length(w->architecture, config),
    };
    if (model.context_length < config->max_positions)
        nb_log("llama.cpp has no sliding window for %s models, so the context is limited to the "
               "window's %d tokens",
               config->family, model.context_length);
    nb_gguf_describe_model(&w->header, w->architecture, config, model.vocab_size);
    nb_gguf_add_file_type(&w->header, w->options->rounding);
    return w->options->describe_text(w->merger.options->context, &model, &w->header, &w->modelfile,
                                     err) &&
           nb_staging_clear(exporter->staging, err);
}

static bool write_files(writer *w, nb_error *err)
{
    const nb_exporter *exporter = &w->merger.exporter;
    char *path = nb_format("%s/" NB_GGUF_FILE, nb_staging_folder(exporter->staging));
    char *modelfile = nb_format("%s/" NB_MODELFILE, nb_staging_folder(exporter->staging));
    nb_buffer start = {0};
    declare_tensors(&w->header, w);
    nb_gguf_header_encode(&start, &w->header);
    w->size_bytes = start.size + w->header.data_bytes;

    /* Again, now that the size is known and the download may have gone to the same disk. */
    if (nb_staging_check_space(exporter->staging, w->size_bytes, err))
        w->file = nb_atomic_file_open(path, 0666, err);
    bool ok = w->file && write_bytes(w, start.data, start.size, err) && write_tensors(w, err);
    NB_ASSERT(!ok || w->written_bytes == w->size_bytes);
    ok = ok && nb_atomic_file_commit(w->file, err) &&
         (w->modelfile.size == 0 ||
          nb_write_file(modelfile, w->modelfile.data, w->modelfile.size, 0666, err)) &&
         nb_staging_commit(exporter->staging, NB_GGUF_FILE, err);
    nb_buffer_free(&start);
    free(modelfile);
    free(path);
    return ok;
}

bool nb_export_gguf(const nb_export_options *options, const nb_merge_options *merge,
                    const nb_gguf_options *gguf, nb_error *err)
{
    writer w = {.options = gguf};
    if (nb_merger_open(&w.merger, options, merge, err))
        w.architecture = nb_gguf_find_architecture(&w.merger.exporter.config, err);
    bool ok = w.architecture && nb_merger_stage(&w.merger, err) && describe(&w, err) &&
              nb_merger_open_base(&w.merger, expected_bytes(&w), err) && write_files(&w, err);
    if (ok) {
        nb_merger_warn_of_rounding(&w.merger, gguf->rounding);
        nb_log("wrote the model to %s/" NB_GGUF_FILE ": %s, in %s", options->output,
               nb_bytes_text((double)w.size_bytes).text, nb_rounding_name(gguf->rounding));
    }
    nb_atomic_file_free(w.file);
    nb_buffer_free(&w.modelfile);
    nb_gguf_header_free(&w.header);
    nb_merger_close(&w.merger);
    return ok;
}
