#include "cli/options/option_hint.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/choice.h"
#include "base/memory.h"
#include "cli/options/option_table.h"

/* In a shorter word, one letter makes another word: min and max. */
enum { SHORTEST_MISTYPED_WORD = 4 };

static const struct {
    const char *ours, *theirs;
} synonyms[] = {
    {"model", "base-model|model-name-or-path"},
    {"output", "output-dir"},
    {"epochs", "num-epochs|num-train-epochs"},
    {"learning-rate", "lr"},
    {"lr-scheduler", "lr-scheduler-type"},
    {"lora-r", "lora-rank"},
    {"target-modules", "lora-target-modules"},
    {"max-length", "max-seq-length|sequence-len|cutoff-len"},
};

typedef struct {
    const char *text;
    size_t length;
} word;

static word first_word(const char *text)
{
    return (word){text, strcspn(text, "-")};
}

/* Equal, or but for a letter that is wrong, missing, extra or swapped, and is not the first. */
static bool is_typed_for(word typed, word known)
{
    size_t shorter = NB_MIN(typed.length, known.length), start = 0, end = 0;
    while (start < shorter && typed.text[start] == known.text[start])
        start++;
    while (start + end < shorter &&
           typed.text[typed.length - 1 - end] == known.text[known.length - 1 - end])
        end++;
    size_t wrong_count = NB_MAX(typed.length, known.length) - start - end;
    bool is_swap = wrong_count == 2 && typed.length == known.length &&
                   typed.text[start] == known.text[start + 1] &&
                   typed.text[start + 1] == known.text[start];
    return wrong_count == 0 ||
           (known.length >= SHORTEST_MISTYPED_WORD && start > 0 && (wrong_count == 1 || is_swap));
}

static bool matches_word_by_word(const char *typed, const char *known)
{
    for (;;) {
        word a = first_word(typed), b = first_word(known);
        if (!is_typed_for(a, b))
            return false;
        if (!typed[a.length] || !known[b.length])
            return !typed[a.length] && !known[b.length];
        typed += a.length + 1;
        known += b.length + 1;
    }
}

static bool matches_but_for_dashes(const char *typed, const char *known)
{
    for (;; typed++, known++) {
        typed += strspn(typed, "-");
        known += strspn(known, "-");
        if (*typed != *known || !*typed)
            return *typed == *known;
    }
}

static bool is_synonym(const char *typed, const char *known)
{
    for (size_t i = 0; i < NB_COUNT(synonyms); i++)
        if (strcmp(known, synonyms[i].ours) == 0)
            return nb_choice_find(synonyms[i].theirs, typed) >= 0;
    return false;
}

const char *nb_option_suggest(const char *name, unsigned commands)
{
    char *typed = nb_strdup(name);
    for (char *c = typed; *c; c++)
        *c = (char)(*c == '_' ? '-' : tolower((unsigned char)*c));
    const char *meant = NULL;
    for (size_t i = 0; i < nb_option_count; i++) {
        const char *known = nb_option_table[i].name;
        if (nb_option_table[i].commands & commands &&
            (matches_but_for_dashes(typed, known) || is_synonym(typed, known) ||
             (!meant && matches_word_by_word(typed, known))))
            meant = known;
    }
    free(typed);
    return meant;
}

static const struct {
    const char *name;
    const char *model_key, *other_keys; /* its jobs have the first, and one of the others */
} trainers[] = {
    [NB_AXOLOTL] = {"Axolotl", "base_model",
                    "datasets|pretraining_dataset|micro_batch_size|sequence_len"},
    [NB_LLAMAFACTORY] = {"LlamaFactory", "model_name_or_path",
                         "dataset|stage|finetuning_type|template|cutoff_len"},
};

nb_trainer nb_trainer_of(const json_t *job)
{
    for (nb_trainer trainer = NB_AXOLOTL; trainer < NB_COUNT(trainers); trainer++) {
        if (!json_object_get(job, trainers[trainer].model_key))
            continue;
        const char *key;
        json_t *value;
        json_object_foreach ((json_t *)job, key, value) {
            if (nb_choice_find(trainers[trainer].other_keys, key) >= 0)
                return trainer;
        }
    }
    return NB_NO_TRAINER;
}

const char *nb_trainer_name(nb_trainer trainer)
{
    return trainers[trainer].name;
}
