#include "model/export/card.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "model/adapter/training_record.h"
#include "model/export/loss_plot.h"

#define SEAL_FORMAT "<!-- nibble rewrites this card unless it has been edited: %s -->\n"

enum { MAX_CARD_BYTES = 1 << 20 };

static const struct {
    const char *title, *library, *relation, *tags;
} kinds[] = {
    [NB_CARD_ADAPTER] = {"A LoRA adapter for", "peft", "adapter", "lora, nibble"},
    [NB_CARD_MERGED] = {"A finetune of", "transformers", "finetune", "nibble"},
    [NB_CARD_QUANTIZED] = {"An NF4 copy of", "transformers", "quantized", "bitsandbytes, nibble"},
};

/* JSON on one line, which is YAML too. The caller frees it. */
static char *value_text(const json_t *value)
{
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(DBL_DIG));
    NB_ASSERT(text);
    return text;
}

/* Text from outside, as code that can end neither its line nor its table cell. */
static void add_code(nb_buffer *text, const char *words)
{
    char *copy = nb_strdup(words);
    nb_make_printable(copy);
    for (char *mark = copy; (mark = strpbrk(mark, "`|"));)
        *mark = '?';
    nb_buffer_printf(text, "`%s`", copy);
    free(copy);
}

static void add_front_matter(nb_buffer *text, const nb_card *card)
{
    nb_buffer_printf(text, "---\nlibrary_name: %s\npipeline_tag: text-generation\ntags: [%s]\n",
                     kinds[card->kind].library, kinds[card->kind].tags);
    /* The hub refuses a card whose base is not the name of one of its models. */
    if (card->commit)
        nb_buffer_printf(text, "base_model: %s\nbase_model_relation: %s\n", card->base,
                         kinds[card->kind].relation);
    nb_buffer_printf(text, "---\n");
}

static void add_results(nb_buffer *text, const json_t *results, bool has_plot)
{
    static const char *const rows[][2] = {
        {"loss", "Training loss of the last step"},
        {"reward_accuracy", "Reward accuracy of the last step"},
        {"reward_margin", "Reward margin of the last step"},
        {"eval_loss", "Loss on held-out data"},
        {"initial_eval_loss", "Loss on held-out data before training"},
        {"eval_reward_accuracy", "Reward accuracy on held-out data"},
        {"eval_reward_margin", "Reward margin on held-out data"},
        {"steps", "Steps"},
        {"examples", "Examples in the data"},
        {"pairs", "Pairs in the data"},
        {"tokens", "Tokens in the data"},
    };
    nb_buffer_printf(text, "\n## Training\n\n");
    if (has_plot)
        nb_buffer_printf(text, "![The loss, step by step](" NB_LOSS_PLOT_FILE ")\n\n");
    nb_buffer_printf(text, "| Result | Value |\n|---|---|\n");
    for (size_t i = 0; i < NB_COUNT(rows); i++) {
        const json_t *value = json_object_get(results, rows[i][0]);
        if (json_is_number(value))
            nb_buffer_printf(text, "| %s | %.*f |\n", rows[i][1], json_is_real(value) ? 4 : 0,
                             json_number_value(value));
    }
}

static void add_settings(nb_buffer *text, json_t *settings)
{
    nb_buffer_printf(text, "\n| Setting | Value |\n|---|---|\n");
    const char *name;
    json_t *value;
    json_object_foreach (settings, name, value) {
        char *words =
            json_is_string(value) ? nb_strdup(json_string_value(value)) : value_text(value);
        nb_buffer_printf(text, "| ");
        add_code(text, name);
        nb_buffer_printf(text, " | ");
        add_code(text, words);
        nb_buffer_printf(text, " |\n");
        free(words);
    }
}

static void add_body(nb_buffer *text, const nb_card *card, bool has_plot)
{
    nb_buffer_printf(text, "\n# %s ", kinds[card->kind].title);
    add_code(text, card->base);
    nb_buffer_printf(text, "\n\n%s\n", card->summary);
    if (card->commit)
        nb_buffer_printf(text, "\nThe base is that model at commit `%s`.\n", card->commit);
    if (json_object_get(card->record, "settings")) {
        add_results(text, json_object_get(card->record, "results"), has_plot);
        add_settings(text, json_object_get(card->record, "settings"));
    }
    nb_buffer_printf(text, "\n");
}

/* The line that follows text[size_bytes] in an unedited card or plot. The caller frees it. */
static char *seal_of(const char *text, size_t size_bytes)
{
    return nb_format(SEAL_FORMAT, nb_hash_hex(nb_hash_of(text, size_bytes)).text);
}

static bool may_replace(const char *path)
{
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    size_t seal_bytes = strlen(SEAL_FORMAT) - strlen("%s") + 2 * sizeof(nb_hash);
    nb_buffer text = {0};
    nb_error ignored;
    bool is_ours = S_ISREG(status.st_mode) && nb_read_file(&text, path, MAX_CARD_BYTES, &ignored) &&
                   text.size >= seal_bytes;
    if (is_ours) {
        char *seal = seal_of(text.data, text.size - seal_bytes);
        is_ours = strcmp(text.data + text.size - seal_bytes, seal) == 0;
        free(seal);
    }
    nb_buffer_free(&text);
    return is_ours;
}

static bool write_sealed(const char *path, nb_buffer *text, nb_error *err)
{
    char *seal = seal_of(text->data, text->size);
    nb_buffer_append_text(text, seal);
    free(seal);
    return nb_write_file(path, text->data, text->size, 0666, err);
}

static bool write_plot(bool *has_plot, const char *folder, const nb_card *card, nb_error *err)
{
    const json_t *results = json_object_get(card->record, "results");
    char *path = nb_format("%s/" NB_LOSS_PLOT_FILE, folder);
    nb_buffer svg = {0};
    *has_plot = may_replace(path) && nb_loss_plot_draw(&svg, json_object_get(results, "loss_curve"),
                                                       json_object_get(results, "eval_loss_curve"));
    bool ok = !*has_plot || write_sealed(path, &svg, err);
    nb_buffer_free(&svg);
    free(path);
    return ok;
}

bool nb_card_write(const char *folder, const nb_card *card, nb_error *err)
{
    char *path = nb_format("%s/" NB_CARD_FILE, folder);
    nb_buffer text = {0};
    bool has_plot = false;
    /* The plot comes before the card, so that a kill leaves no broken link. */
    bool ok = (!card->record || nb_training_record_write(folder, card->record, err)) &&
              nb_tokenizer_texts_write(folder, &card->tokenizer, err) &&
              write_plot(&has_plot, folder, card, err);
    if (!may_replace(path)) {
        nb_log(NB_CARD_FILE " is somebody's own text, so no model card takes its place");
    } else if (ok) {
        add_front_matter(&text, card);
        add_body(&text, card, has_plot);
        ok = write_sealed(path, &text, err);
    }
    nb_buffer_free(&text);
    free(path);
    return ok;
}
