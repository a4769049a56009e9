#include "job/setting_table.h"

#include <float.h>
#include <string.h>

#include "job/settings.h"

enum {
    READS_DATA = NB_FOR_DATA | NB_FOR_EVAL | NB_FOR_PLAN,
    RUNS_MODEL = NB_FOR_EVAL | NB_FOR_GENERATE | NB_FOR_BENCH,
    TAKES_ADAPTER = NB_FOR_EVAL | NB_FOR_GENERATE | NB_FOR_MERGE,
};

#define AT(field) offsetof(nb_job_settings, field)

/* clang-format off */
const nb_setting nb_setting_table[] = {
    {"model", "MODEL", NB_VALUE_TEXT, AT(model),
     NB_DECIDES_CONTENT, READS_DATA | RUNS_MODEL | NB_FOR_QUANTIZE | NB_FOR_MERGE,
     .help = "a model folder or a Hugging Face name; beside an adapter, by default its base",
     .required_for = ~(unsigned)TAKES_ADAPTER, .is_unrecorded = true, .section = "Model"},
    {"quant", NB_QUANT_NAMES, NB_VALUE_CHOICE, AT(quant),
     NB_DECIDES_ADAPTER, RUNS_MODEL | NB_FOR_MERGE | NB_FOR_PLAN,
     .help = "how the base's linear weights are packed, unless they already are", .preset = "nf4"},
    {"precision", "auto|fp32|bf16|fp8", NB_VALUE_CHOICE, AT(precision),
     NB_MAY_CHANGE, RUNS_MODEL | NB_FOR_SELFTEST | NB_FOR_PLAN,
     .help = "of activations and products; auto is fp32 on a CPU and bf16 on a GPU; fp8 needs "
             "sm_89 or later", .preset = "auto"},
    {"allow-other-base", NULL, NB_VALUE_SWITCH, AT(allows_other_base),
     NB_MAY_CHANGE, TAKES_ADAPTER,
     .help = "apply the adapter even if --model has other weights than it was trained on"},

    {"data", "FILE", NB_VALUE_PATHS, AT(data),
     NB_DECIDES_CONTENT, READS_DATA | NB_FOR_GENERATE,
     .help = "chats, prompts, pairs or text: a file (JSON Lines, JSON, CSV, Parquet, Arrow or "
             "text), a folder, a pattern, or OWNER/NAME[/SUBSET][:SPLIT][@REVISION] on the hub; "
             "each may have a slice such as [:1000]; may be repeated",
     .is_required = true, .required_for = NB_FOR_DATA | NB_FOR_EVAL, .is_unrecorded = true,
     .section = "Data"},
    {"columns", "LIST", NB_VALUE_PAIRS, AT(rows.columns),
     NB_DECIDES_CONTENT, READS_DATA | NB_FOR_GENERATE,
     .help = "other names for the columns, such as prompt=Frage; ignore=NAME leaves one unread",
     .is_unrecorded = true},
    {"skip-bad-rows", NULL, NB_VALUE_SWITCH, AT(rows.skip_bad_rows),
     NB_DECIDES_CONTENT, READS_DATA | NB_FOR_GENERATE,
     .help = "drop and count broken rows, instead of refusing the file", .is_unrecorded = true},
    {"skip-lines", "FILE:LINE,...", NB_VALUE_ITEMS, AT(skip_lines),
     NB_MAY_CHANGE, NB_FOR_TRAINING_ALONE,
     .help = "rows to leave out from the current step on; may be added on a resume"},
    {"train-on", "assistant|all", NB_VALUE_CHOICE, AT(rows.train_on),
     NB_DECIDES_CONTENT, READS_DATA,
     .help = "the tokens to learn: answers only, or prompts too", .preset = "assistant"},
    {"chat-template", "FILE", NB_VALUE_TEXT, AT(rows.chat.template_file),
     NB_DECIDES_CONTENT, READS_DATA | NB_FOR_GENERATE | NB_FOR_MERGE,
     .help = "a Jinja template, in place of the model's own"},
    {"template-vars", "LIST", NB_VALUE_VARIABLES, AT(rows.chat.variables),
     NB_DECIDES_CONTENT, READS_DATA | NB_FOR_GENERATE | NB_FOR_MERGE,
     .help = "variables for the template, such as enable_thinking=false"},
    {"max-length", "N", NB_VALUE_INTEGER, AT(rows.max_length),
     NB_DECIDES_ADAPTER, READS_DATA | NB_FOR_BENCH,
     .help = "tokens at which an example is cut",
     .preset = "2048", .range = {2, NB_MAX_MICRO_BATCH_TOKENS, NB_CLOSED}},
    {"batch-size", "N", NB_VALUE_INTEGER, AT(batches.batch_size),
     NB_DECIDES_ADAPTER, NB_FOR_DATA | NB_FOR_BENCH | NB_FOR_PLAN,
     .help = "examples or pairs a step, over the whole fleet",
     .preset = "16", .range = {1, 1 << 20, NB_CLOSED}},
    {"micro-batch-tokens", "N", NB_VALUE_INTEGER, AT(batches.micro_batch_tokens),
     NB_DECIDES_ADAPTER, NB_FOR_DATA | NB_FOR_EVAL | NB_FOR_BENCH | NB_FOR_PLAN,
     .help = "tokens that a device takes at a time, with shared ones counted once",
     .preset = "2048", .range = {1, NB_MAX_MICRO_BATCH_TOKENS, NB_CLOSED}},
    {"no-shuffle", NULL, NB_VALUE_SWITCH, AT(no_shuffle),
     NB_DECIDES_ADAPTER, NB_FOR_TRAINING_ALONE,
     .help = "take the examples in file order"},

    {"lora-r", "N", NB_VALUE_INTEGER, AT(lora_rank),
     NB_DECIDES_ADAPTER, NB_FOR_BENCH | NB_FOR_PLAN,
     .help = "the rank", .preset = "16", .range = {1, NB_MAX_RANK, NB_CLOSED},
     .comes_with_adapter = true, .section = "Adapter"},
    {"lora-alpha", "X", NB_VALUE_REAL, AT(lora_alpha),
     NB_DECIDES_ADAPTER, NB_FOR_BENCH,
     .help = "the adapter's output is scaled by alpha / rank",
     .preset = "32", .range = {0, 1e9, NB_ABOVE_MIN}, .comes_with_adapter = true},
    {"lora-dropout", "P", NB_VALUE_REAL, AT(lora_dropout),
     NB_DECIDES_ADAPTER, NB_FOR_DATA | NB_FOR_BENCH | NB_FOR_PLAN,
     .help = "the share of the adapter's inputs to drop",
     .preset = "0", .range = {0, 1, NB_BELOW_MAX}},
    {"target-modules", "LIST", NB_VALUE_WORDS, AT(target_modules),
     NB_DECIDES_ADAPTER, NB_FOR_BENCH | NB_FOR_PLAN,
     .help = "modules to adapt, such as q_proj,v_proj or all-linear,lm_head,experts",
     .preset = "all-linear", .comes_with_adapter = true},
    {"dora", NULL, NB_VALUE_SWITCH, AT(use_dora),
     NB_DECIDES_ADAPTER, NB_FOR_BENCH | NB_FOR_PLAN,
     .help = "also train the length of each adapted row, as DoRA does"},
    {"add-tokens", "LIST", NB_VALUE_TOKENS, AT(add_tokens),
     NB_DECIDES_ADAPTER, NB_FOR_DATA | NB_FOR_BENCH | NB_FOR_PLAN,
     .help = "new special tokens, whose embeddings are then trained"},
    {"train-tokens", "LIST", NB_VALUE_TOKENS, AT(train_tokens),
     NB_DECIDES_ADAPTER, NB_FOR_BENCH | NB_FOR_PLAN,
     .help = "tokens whose embeddings are trained, by their text or their id"},
    {"init-adapter", "DIR", NB_VALUE_TEXT, AT(init_adapter),
     NB_DECIDES_CONTENT, NB_FOR_TRAINING_ALONE,
     .help = "a PEFT adapter to start from, with its rank, alpha, targets, DoRA and tokens"},

    {"epochs", "X", NB_VALUE_REAL, AT(epochs),
     NB_DECIDES_LENGTH, NB_FOR_DATA,
     .help = "passes over the data",
     .preset = "1", .range = {0, DBL_MAX, NB_ABOVE_MIN}, .section = "Training"},
    {"max-steps", "N", NB_VALUE_INTEGER, AT(max_steps),
     NB_DECIDES_LENGTH, NB_FOR_DATA | NB_FOR_BENCH,
     .help = "run exactly this many steps", .range = {1, INT32_MAX, NB_CLOSED}},
    {"extend", NULL, NB_VALUE_SWITCH, AT(extend),
     NB_MAY_CHANGE, NB_FOR_TRAINING_ALONE,
     .help = "let a resume raise --max-steps or --epochs"},
    {"learning-rate", "X", NB_VALUE_REAL, AT(schedule.peak_rate),
     NB_DECIDES_ADAPTER, NB_FOR_TRAINING_ALONE,
     .help = "AdamW's rate at its peak; for DPO the default is 1e-5",
     .preset = "2e-4", .range = {0, DBL_MAX, NB_CLOSED}},
    {"lr-scheduler", NB_SCHEDULE_NAMES, NB_VALUE_CHOICE, AT(schedule.kind),
     NB_DECIDES_ADAPTER, NB_FOR_TRAINING_ALONE,
     .help = "how the rate changes; constant has no warm-up", .preset = "cosine"},
    {"warmup-steps", "X", NB_VALUE_REAL, AT(schedule.warmup),
     NB_DECIDES_ADAPTER, NB_FOR_TRAINING_ALONE,
     .help = "steps of warm-up; below 1, a fraction of all steps",
     .preset = "0.03", .range = {0, DBL_MAX, NB_CLOSED}},
    {"weight-decay", "X", NB_VALUE_REAL, AT(optimizer.weight_decay),
     NB_DECIDES_ADAPTER, NB_FOR_TRAINING_ALONE,
     .help = "AdamW's decay", .preset = "0", .range = {0, DBL_MAX, NB_CLOSED}},
    {"max-grad-norm", "X", NB_VALUE_REAL, AT(optimizer.max_gradient_norm),
     NB_DECIDES_ADAPTER, NB_FOR_TRAINING_ALONE,
     .help = "clip the gradient to this norm; 0 for never",
     .preset = "1", .range = {0, DBL_MAX, NB_CLOSED}},

    {"objective", NB_OBJECTIVE_NAMES, NB_VALUE_CHOICE, AT(rows.objective),
     NB_DECIDES_ADAPTER, READS_DATA,
     .help = "auto is dpo for rows with a chosen and a rejected answer; sft trains on the chosen",
     .preset = "auto", .section = "Preferences"},
    {"dpo-beta", "X", NB_VALUE_REAL, AT(dpo.beta),
     NB_DECIDES_ADAPTER, NB_FOR_EVAL,
     .help = "the higher, the closer the model stays to its reference",
     .preset = "0.1", .range = {1e-4, 1e4, NB_CLOSED}, .is_of_dpo = true},
    {"dpo-loss", NB_DPO_LOSS_NAMES, NB_VALUE_CHOICE, AT(dpo.loss),
     NB_DECIDES_ADAPTER, NB_FOR_EVAL,
     .help = "the loss of a pair", .preset = "sigmoid", .is_of_dpo = true},
    {"sft-weight", "X", NB_VALUE_REAL, AT(dpo.sft_weight),
     NB_DECIDES_ADAPTER, NB_FOR_EVAL,
     .help = "add this much of the supervised loss on the chosen answers",
     .preset = "0", .range = {0, 1e4, NB_CLOSED}, .is_of_dpo = true},

    {"eval-data", "FILE", NB_VALUE_PATHS, AT(eval.data),
     NB_DECIDES_CONTENT, NB_FOR_TRAINING_ALONE,
     .help = "held-out data to measure the loss on, named as for --data; may be repeated",
     .is_unrecorded = true, .section = "Evaluation"},
    {"eval-fraction", "X", NB_VALUE_REAL, AT(eval.fraction),
     NB_DECIDES_ADAPTER, NB_FOR_DATA | NB_FOR_EVAL,
     .help = "hold out this share of --data instead",
     .range = {0, 1, NB_BELOW_MAX}, .is_of_evaluation = true},
    {"eval-steps", "N", NB_VALUE_INTEGER, AT(eval.steps),
     NB_DECIDES_ADAPTER, NB_FOR_TRAINING_ALONE,
     .help = "evaluate every so many steps, besides at the end",
     .range = {0, INT32_MAX, NB_CLOSED}, .is_of_evaluation = true},
    {"patience", "N", NB_VALUE_INTEGER, AT(eval.patience),
     NB_DECIDES_ADAPTER, NB_FOR_TRAINING_ALONE,
     .help = "finish once this many evaluations in a row bring no new lowest loss",
     .range = {0, INT32_MAX, NB_CLOSED}, .is_of_evaluation = true},

    {"seed", "N", NB_VALUE_SEED, AT(batches.seed),
     NB_DECIDES_ADAPTER, NB_FOR_GENERATE | NB_FOR_DATA | NB_FOR_EVAL,
     .help = "of everything random", .preset = "0", .section = "General"},
};
/* clang-format on */

const size_t nb_setting_count = NB_COUNT(nb_setting_table);
_Static_assert(NB_COUNT(nb_setting_table) <= NB_MAX_SETTINGS, "raise NB_MAX_SETTINGS");

const nb_setting *nb_setting_find(const char *name)
{
    for (size_t i = 0; i < nb_setting_count; i++)
        if (strcmp(name, nb_setting_table[i].name) == 0)
            return &nb_setting_table[i];
    return NULL;
}
