#include "cli/option_table.h"

#include <ctype.h>
#include <float.h>
#include <string.h>

#include "cli/options.h"

enum {
    TRAIN = 1 << NB_COMMAND_TRAIN,
    SERVER = 1 << NB_COMMAND_SERVER,
    WORKER = 1 << NB_COMMAND_WORKER,
    STATUS = 1 << NB_COMMAND_STATUS,
    CONTROL = 1 << NB_COMMAND_PAUSE | 1 << NB_COMMAND_RESUME | 1 << NB_COMMAND_SAVE |
              1 << NB_COMMAND_STOP,
    DRAIN = 1 << NB_COMMAND_DRAIN,
    FETCH = 1 << NB_COMMAND_FETCH,
    CREDENTIALS = 1 << NB_COMMAND_CREDENTIALS,
    DATA = 1 << NB_COMMAND_DATA,
    EVAL = 1 << NB_COMMAND_EVAL,
    GENERATE = 1 << NB_COMMAND_GENERATE,
    BENCH = 1 << NB_COMMAND_BENCH,
    SELFTEST = 1 << NB_COMMAND_SELFTEST,

    JOB = TRAIN | SERVER,
    READS_DATA = JOB | DATA | EVAL,
    RUNS_MODEL = JOB | EVAL | GENERATE | BENCH,
    DEVICE = TRAIN | WORKER | EVAL | GENERATE | BENCH | SELFTEST,
    CONNECT = WORKER | STATUS | CONTROL | DRAIN | FETCH,
    EVERY = (1 << NB_COMMAND_COUNT) - 1,
};

#define AT(field) offsetof(nb_options, field)

/* clang-format off */
const nb_option nb_option_table[] = {
    {"model", "MODEL", NB_OPTION_TEXT, AT(job.model), RUNS_MODEL | DATA,
     .help = "a model folder or a Hugging Face name",
     .required_by = EVERY, .section = "Model"},
    {"quant", "nf4|none", NB_OPTION_CHOICE, AT(job.quant), RUNS_MODEL,
     .help = "how the base's linear weights are packed", .preset = "nf4"},
    {"precision", "auto|fp32|bf16", NB_OPTION_CHOICE, AT(job.precision), RUNS_MODEL,
     .help = "of activations: fp32 on a CPU, bf16 on a GPU", .preset = "auto"},
    {"adapter", "DIR", NB_OPTION_TEXT, AT(adapter), EVAL | GENERATE,
     .help = "a PEFT adapter to apply"},

    {"data", "FILE", NB_OPTION_TEXT, AT(job.data), READS_DATA,
     .help = "JSON Lines of text, prompt/completion or input_ids/labels",
     .required_by = EVERY, .section = "Data"},
    {"max-length", "N", NB_OPTION_INTEGER, AT(job.max_length), READS_DATA | BENCH,
     .help = "tokens at which an example is cut",
     .preset = "2048", .range = {2, NB_MAX_MICRO_BATCH_TOKENS, NB_CLOSED}},
    {"batch-size", "N", NB_OPTION_INTEGER, AT(job.batches.batch_size), JOB | DATA | BENCH,
     .help = "examples a step, over the whole fleet",
     .preset = "16", .range = {1, 1 << 20, NB_CLOSED}},
    {"micro-batch-tokens", "N", NB_OPTION_INTEGER, AT(job.batches.micro_batch_tokens),
     JOB | EVAL | BENCH,
     .help = "tokens that a device takes at a time",
     .preset = "2048", .range = {1, NB_MAX_MICRO_BATCH_TOKENS, NB_CLOSED}},
    {"no-shuffle", NULL, NB_OPTION_SWITCH, AT(no_shuffle), JOB,
     .help = "take the examples in file order"},

    {"lora-r", "N", NB_OPTION_INTEGER, AT(job.lora_rank), JOB | BENCH,
     .help = "the rank",
     .preset = "16", .range = {1, NB_MAX_RANK, NB_CLOSED}, .section = "Adapter"},
    {"lora-alpha", "X", NB_OPTION_REAL, AT(job.lora_alpha), JOB | BENCH,
     .help = "the adapter's output is scaled by alpha / rank",
     .preset = "32", .range = {0, 1e9, NB_ABOVE_MIN}},
    {"lora-dropout", "P", NB_OPTION_REAL, AT(job.lora_dropout), JOB | BENCH,
     .help = "the share of the adapter's inputs to drop",
     .preset = "0", .range = {0, 1, NB_BELOW_MAX}},
    {"target-modules", "LIST", NB_OPTION_LIST, AT(job.target_modules), JOB | BENCH,
     .help = "modules to adapt, such as q_proj,v_proj", .preset = "all-linear"},
    {"init-adapter", "DIR", NB_OPTION_TEXT, AT(job.init_adapter), JOB,
     .help = "a PEFT adapter to start from, with its rank, alpha and targets"},

    {"epochs", "X", NB_OPTION_REAL, AT(job.epochs), JOB,
     .help = "passes over the data",
     .preset = "1", .range = {0, DBL_MAX, NB_ABOVE_MIN}, .section = "Training"},
    {"max-steps", "N", NB_OPTION_INTEGER, AT(job.max_steps), JOB | BENCH,
     .help = "run exactly this many steps", .range = {1, INT32_MAX, NB_CLOSED}},
    {"learning-rate", "X", NB_OPTION_REAL, AT(job.schedule.peak_rate), JOB,
     .help = "AdamW's rate at its peak", .preset = "2e-4", .range = {0, DBL_MAX, NB_CLOSED}},
    {"lr-scheduler", "cosine|linear|constant|constant_with_warmup", NB_OPTION_CHOICE,
     AT(job.schedule.kind), JOB,
     .help = "how the rate changes; constant has no warm-up", .preset = "cosine"},
    {"warmup-steps", "X", NB_OPTION_REAL, AT(job.schedule.warmup), JOB,
     .help = "steps of warm-up; below 1, a fraction of all steps",
     .preset = "0.03", .range = {0, DBL_MAX, NB_CLOSED}},
    {"weight-decay", "X", NB_OPTION_REAL, AT(job.optimizer.weight_decay), JOB,
     .help = "AdamW's decay", .preset = "0", .range = {0, DBL_MAX, NB_CLOSED}},
    {"max-grad-norm", "X", NB_OPTION_REAL, AT(job.optimizer.max_gradient_norm), JOB,
     .help = "clip the gradient to this norm; 0 for never",
     .preset = "1", .range = {0, DBL_MAX, NB_CLOSED}},
    {"audit", "FRACTION", NB_OPTION_REAL, AT(audit_fraction), JOB,
     .help = "the share of the work that two workers do, to catch faulty hardware",
     .preset = "0", .range = {0, 1, NB_CLOSED}},

    {"output", "DIR", NB_OPTION_TEXT, AT(output), JOB | FETCH,
     .help = "the folder for the adapter and the metrics",
     .required_by = EVERY, .section = "Output"},
    {"save-steps", "N", NB_OPTION_INTEGER, AT(save.steps), JOB,
     .help = "write a checkpoint every so many steps", .range = {0, INT32_MAX, NB_CLOSED}},
    {"save-seconds", "X", NB_OPTION_REAL, AT(save.seconds), JOB,
     .help = "write a checkpoint this often; 0 for never",
     .preset = "300", .range = {0, DBL_MAX, NB_CLOSED}},

    {"prompt", "TEXT", NB_OPTION_TEXT, AT(prompt), GENERATE,
     .help = "the text to continue", .required_by = EVERY, .section = "Generating"},
    {"max-new-tokens", "N", NB_OPTION_INTEGER, AT(max_new_tokens), GENERATE,
     .help = "stop after this many tokens",
     .preset = "128", .range = {1, NB_MAX_MICRO_BATCH_TOKENS, NB_CLOSED}},
    {"temperature", "X", NB_OPTION_REAL, AT(temperature), GENERATE,
     .help = "of sampling; 0 always takes the likeliest token",
     .preset = "0", .range = {0, DBL_MAX, NB_CLOSED}},

    {"workers", "N", NB_OPTION_INTEGER, AT(worker_count), TRAIN,
     .help = "local worker processes",
     .preset = "1", .range = {1, NB_MAX_LOCAL_WORKERS, NB_CLOSED}, .section = "Devices"},
    {"device", "auto|cpu|cuda", NB_OPTION_CHOICE, AT(device.choice), DEVICE,
     .help = "what to compute on", .preset = "auto"},
    {"devices", "N", NB_OPTION_INTEGER, AT(device.device_count), DEVICE,
     .help = "GPUs to use, by default all; on a CPU, groups of threads",
     .range = {1, NB_MAX_DEVICES, NB_CLOSED}},
    {"activations", "auto|keep|recompute", NB_OPTION_CHOICE, AT(device.activations),
     TRAIN | WORKER | BENCH,
     .help = "for the backward pass; auto keeps as many as fit", .preset = "auto"},
    {"cuda-module", "FILE", NB_OPTION_TEXT, AT(device.cuda_module), DEVICE,
     .help = "the CUDA back end; by default libnibble-cuda.so beside the program"},
    {"nccl-timeout", "SECONDS", NB_OPTION_REAL, AT(device.nccl_timeout_seconds), DEVICE & ~GENERATE,
     .help = "to wait for NCCL's start, and for each transfer between GPUs",
     .preset = "60", .range = {0.1, 86400, NB_CLOSED}},
    {"threads", "N", NB_OPTION_INTEGER, AT(device.thread_count), DEVICE | READS_DATA,
     .help = "threads in each process; by default, its share of all cores",
     .range = {1, 1024, NB_CLOSED}},
    {"cache-dir", "DIR", NB_OPTION_TEXT, AT(cache.folder), DEVICE | SERVER,
     .help = "where servers and workers keep packed bases; by default ~/.cache/nibble"},
    {"cache-limit", "SIZE", NB_OPTION_SIZE, AT(cache.limit_bytes), JOB | WORKER,
     .help = "past this, bases that are not in use are dropped from it", .preset = "64GiB"},

    {"listen", "HOST:PORT", NB_OPTION_ADDRESS, AT(listen), SERVER,
     .help = "where to listen; port 0 picks a free one",
     .preset = NB_DEFAULT_ADDRESS, .section = "Network"},
    {"advertise", "HOST:PORT", NB_OPTION_ADDRESS, AT(advertise), SERVER | CREDENTIALS,
     .help = "the address to put in the access files"},
    {"linger", NULL, NB_OPTION_SWITCH, AT(linger), SERVER,
     .help = "keep answering after the job has ended"},
    {"join", "FILE", NB_OPTION_TEXT, AT(connect.file), CONNECT,
     .help = "the server's join.json or admin.json"},
    {"server", "HOST:PORT", NB_OPTION_ADDRESS, AT(connect.address), CONNECT,
     .help = "the server's address, in place of the file's"},
    {"insecure", NULL, NB_OPTION_SWITCH, AT(connect.insecure), SERVER | CONNECT,
     .help = "no TLS and no tokens; both sides must say so"},
    {"name", "NAME", NB_OPTION_TEXT, AT(name), WORKER | DRAIN,
     .help = "the worker in logs and status; by default, its host and process id",
     .required_by = DRAIN, .operand_of = DRAIN},
    {"stay", NULL, NB_OPTION_SWITCH, AT(stay), WORKER,
     .help = "when a job ends, wait for the next"},
    {"credentials", "DIR", NB_OPTION_TEXT, AT(credentials), SERVER | CREDENTIALS,
     .help = "a certificate and tokens that several jobs share",
     .required_by = CREDENTIALS, .operand_of = CREDENTIALS},
    {"tls-cert", "FILE", NB_OPTION_TEXT, AT(own_certificate.chain), CREDENTIALS,
     .help = "your own certificate chain, in PEM"},
    {"tls-key", "FILE", NB_OPTION_TEXT, AT(own_certificate.private_key), CREDENTIALS,
     .help = "its private key"},
    {"tls-ca", "FILE", NB_OPTION_TEXT, AT(own_certificate.authority), CREDENTIALS,
     .help = "the root that signed it, unless the chain holds that"},

    {"seed", "N", NB_OPTION_SEED, AT(job.batches.seed), JOB | GENERATE,
     .help = "of everything random", .preset = "0", .section = "General"},
    {"json", NULL, NB_OPTION_SWITCH, AT(json), STATUS | DATA | EVAL | BENCH,
     .help = "print JSON"},
    {"config", "FILE", NB_OPTION_TEXT, AT(config), EVERY,
     .help = "a YAML file of options"},
};
/* clang-format on */

const size_t nb_option_count = NB_COUNT(nb_option_table);
_Static_assert(NB_COUNT(nb_option_table) <= NB_MAX_OPTIONS, "raise NB_MAX_OPTIONS");

static int dashed(char c)
{
    return c == '_' ? '-' : (unsigned char)c;
}

const nb_option *nb_option_find(const char *name)
{
    for (size_t i = 0; i < nb_option_count; i++) {
        const char *known = nb_option_table[i].name;
        size_t at = 0;
        while (known[at] && known[at] == dashed(name[at]))
            at++;
        if (!known[at] && !name[at])
            return &nb_option_table[i];
    }
    return NULL;
}

/* Levenshtein's, ignoring case. */
static size_t edit_distance(const char *typed, const char *known)
{
    size_t row[64], length = strlen(known);
    NB_ASSERT(length < NB_COUNT(row));
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (tolower(dashed(*typed)) != known[j - 1]);
            size_t added_or_dropped = NB_MIN(row[j], row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = NB_MIN(replaced, added_or_dropped);
        }
    }
    return row[length];
}

const char *nb_option_suggest(const char *name, unsigned commands)
{
    const char *closest = NULL;
    size_t least = strlen(name) / 3 + 2;
    for (size_t i = 0; i < nb_option_count; i++) {
        size_t distance = edit_distance(name, nb_option_table[i].name);
        if (nb_option_table[i].commands & commands && distance < least) {
            least = distance;
            closest = nb_option_table[i].name;
        }
    }
    return closest;
}
