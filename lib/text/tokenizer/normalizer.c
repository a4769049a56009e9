#include "text/tokenizer/normalizer.h"

#include "text/tokenizer/nfc.h"

static bool read_step(void *context, const json_t *component, const char *type, nb_error *err)
{
    nb_normalizer *normalizer = context;
    if (normalizer->step_count == NB_MAX_TOKENIZER_STEPS)
        return nb_fail_unsupported(err, "a normalizer of over %d steps", NB_MAX_TOKENIZER_STEPS);
    nb_normalizer_step *step = &normalizer->steps[normalizer->step_count++];

    if (strcmp(type, "NFC") == 0) {
        step->kind = NB_NORMALIZE_NFC;
        return true;
    }
    if (strcmp(type, "Prepend") == 0) {
        step->kind = NB_NORMALIZE_PREPEND;
        return nb_component_character(&step->to, component, "prepend", err);
    }
    if (strcmp(type, "Replace") == 0) {
        step->kind = NB_NORMALIZE_REPLACE;
        return nb_component_replace(&step->from, &step->to, component, err);
    }
    return nb_fail_unsupported(err, "the normalizer %.40s", type);
}

bool nb_normalizer_read(nb_normalizer *normalizer, const json_t *component, nb_error *err)
{
    return nb_component_each(component, "normalizers", read_step, normalizer, err);
}

static void apply(const nb_normalizer_step *step, nb_rewrite *out, nb_piece piece)
{
    switch (step->kind) {
    case NB_NORMALIZE_NFC:
        nb_rewrite_nfc(out, piece);
        break;
    case NB_NORMALIZE_PREPEND:
        /* It exists only because of the text after it, so it takes that text's mark. */
        nb_rewrite_put(out, step->to, piece.marks[0]);
        nb_rewrite_copy(out, piece);
        break;
    case NB_NORMALIZE_REPLACE:
        nb_rewrite_replacing(out, piece, step->from, step->to);
        break;
    }
}

nb_piece nb_normalize(const nb_normalizer *normalizer, nb_normalizer_scratch *scratch,
                      nb_piece piece)
{
    for (size_t i = 0; i < normalizer->step_count; i++) {
        nb_rewrite *out = &scratch->rewrites[i % 2];
        nb_rewrite_clear(out);
        apply(&normalizer->steps[i], out, piece);
        piece = nb_rewrite_result(out, piece);
    }
    return piece;
}

void nb_normalizer_scratch_free(nb_normalizer_scratch *scratch)
{
    nb_rewrite_free(&scratch->rewrites[0]);
    nb_rewrite_free(&scratch->rewrites[1]);
}
