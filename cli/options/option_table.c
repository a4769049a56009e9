#include "cli/options/option_table.h"

#include <float.h>
#include <string.h>

#include "cli/options/options.h"
#include "server/server.h"

enum {
    TRAIN = 1 << NB_COMMAND_TRAIN,
    SERVER = 1 << NB_COMMAND_SERVER,
    WORKER = 1 << NB_COMMAND_WORKER,
    SUBMIT = 1 << NB_COMMAND_SUBMIT,
    JOBS = 1 << NB_COMMAND_JOBS,
    STATUS = 1 << NB_COMMAND_STATUS,
    CONTROL = 1 << NB_COMMAND_PAUSE | 1 << NB_COMMAND_RESUME | 1 << NB_COMMAND_SAVE |
              1 << NB_COMMAND_STOP,
    DRAIN = 1 << NB_COMMAND_DRAIN,
    FETCH = 1 << NB_COMMAND_FETCH,
    CREDENTIALS = 1 << NB_COMMAND_CREDENTIALS,
    IMPORT = 1 << NB_COMMAND_IMPORT,
    DATA = 1 << NB_COMMAND_DATA,
    EVAL = 1 << NB_COMMAND_EVAL,
    GENERATE = 1 << NB_COMMAND_GENERATE,
    QUANTIZE = 1 << NB_COMMAND_QUANTIZE,
    MERGE = 1 << NB_COMMAND_MERGE,
    PLAN = 1 << NB_COMMAND_PLAN,
    BENCH = 1 << NB_COMMAND_BENCH,
    SELFTEST = 1 << NB_COMMAND_SELFTEST,

    JOB = TRAIN | SERVER,
    READS_DATA = JOB | DATA | EVAL | PLAN,
    DEVICE = TRAIN | WORKER | EVAL | GENERATE | BENCH | SELFTEST,
    CONNECT = WORKER | SUBMIT | JOBS | STATUS | CONTROL | DRAIN | FETCH,
    EVERY = (1 << NB_COMMAND_COUNT) - 1,
};

#define AT(field) offsetof(nb_options, field)

/* Whatever bears on the adapter belongs in job/setting_table.c instead. */
/* clang-format off */
static const nb_option own_options[] = {
    {"adapter", "DIR", NB_VALUE_TEXT, AT(adapter), EVAL | GENERATE | MERGE,
     .help = "a PEFT adapter to apply", .required_by = MERGE,
     .section = "Model"},

    {"show", "N", NB_VALUE_INTEGER, AT(shown_count), DATA,
     .help = "examples or pairs to print, with their trained tokens marked",
     .preset = "3", .range = {0, INT32_MAX, NB_CLOSED}, .section = "Data"},

    {"reference-adapter", "DIR", NB_VALUE_TEXT, AT(reference_adapter), EVAL,
     .help = "the adapter that rewards are measured against; by default the job's --init-adapter",
     .section = "Preferences"},

    {"audit", "FRACTION", NB_VALUE_REAL, AT(audit_fraction), JOB | SUBMIT,
     .help = "the share of the work that two workers do, to catch faulty hardware",
     .preset = "0", .range = {0, 1, NB_CLOSED},
     .section = "Training"},

    {"output", "DIR", NB_VALUE_TEXT, AT(output), JOB | FETCH | QUANTIZE | MERGE,
     .help = "the folder for the result",
     .required_by = EVERY, .section = "Output"},
    {"format", "safetensors|gguf", NB_VALUE_CHOICE, AT(format), MERGE,
     .help = "for transformers and vLLM, or for llama.cpp and Ollama", .preset = "safetensors"},
    {"gguf-type", "bf16|f16|q8_0", NB_VALUE_CHOICE, AT(gguf_type), MERGE,
     .help = "of the matrices in a GGUF file", .preset = "bf16"},
    {"save-steps", "N", NB_VALUE_INTEGER, AT(save_steps), JOB | SUBMIT,
     .help = "write a checkpoint every so many steps", .range = {0, INT32_MAX, NB_CLOSED}},
    {"save-seconds", "X", NB_VALUE_REAL, AT(save_seconds), JOB | SUBMIT,
     .help = "write a checkpoint this often; 0 for never",
     .preset = "300", .range = {0, DBL_MAX, NB_CLOSED}},
    {"best", NULL, NB_VALUE_SWITCH, AT(best), FETCH,
     .help = "the adapter with the lowest evaluation loss, not the latest"},

    {"watch", NULL, NB_VALUE_SWITCH, AT(watch), STATUS,
     .help = "keep the view up to date until the job ends", .section = "Watching"},
    {"prometheus", "FILE", NB_VALUE_TEXT, AT(prometheus), JOB,
     .help = "keep the job's figures in this file, for node_exporter's textfile collector"},
    {"trace", "FILE", NB_VALUE_TEXT, AT(trace), TRAIN | WORKER | BENCH,
     .help = "write a timeline of the first steps' kernels and transfers, for Perfetto"},
    {"log-format", "text|json", NB_VALUE_CHOICE, AT(log_format), EVERY,
     .help = "of the log on standard error", .preset = "text"},

    {"prompt", "TEXT", NB_VALUE_TEXT, AT(prompt), GENERATE,
     .help = "the user's message, or the text to continue; without it or --data, a chat",
     .section = "Generating"},
    {"system", "TEXT", NB_VALUE_TEXT, AT(system), GENERATE,
     .help = "a system message to put before it"},
    {"raw", NULL, NB_VALUE_SWITCH, AT(raw), GENERATE,
     .help = "continue the prompt as plain text, without the chat template; the default after "
             "training on plain text"},
    {"max-new-tokens", "N", NB_VALUE_INTEGER, AT(max_new_tokens), GENERATE,
     .help = "stop after this many tokens",
     .preset = "128", .range = {1, NB_MAX_MICRO_BATCH_TOKENS, NB_CLOSED}},
    {"temperature", "X", NB_VALUE_REAL, AT(temperature), GENERATE,
     .help = "of sampling; 0 always takes the likeliest token",
     .preset = "0", .range = {0, DBL_MAX, NB_CLOSED}},
    {"top-k", "N", NB_VALUE_INTEGER, AT(top_k), GENERATE,
     .help = "draw only from this many of the likeliest tokens",
     .range = {1, INT32_MAX, NB_CLOSED}},
    {"top-p", "P", NB_VALUE_REAL, AT(top_p), GENERATE,
     .help = "draw only from the likeliest tokens that together have this probability",
     .preset = "1", .range = {0, 1, NB_ABOVE_MIN}},
    {"stop", "TEXT", NB_VALUE_TEXTS, AT(stops), GENERATE,
     .help = "end an answer before this text; may be repeated"},

    {"workers", "N", NB_VALUE_INTEGER, AT(worker_count), TRAIN,
     .help = "local worker processes",
     .preset = "1", .range = {1, NB_MAX_LOCAL_WORKERS, NB_CLOSED}, .section = "Devices"},
    {"device", "auto|cpu|cuda", NB_VALUE_CHOICE, AT(device.choice), DEVICE,
     .help = "what to compute on", .preset = "auto"},
    {"devices", "N", NB_VALUE_INTEGER, AT(device.device_count), DEVICE | PLAN,
     .help = "GPUs to use, by default all; on a CPU, groups of threads",
     .range = {1, NB_MAX_DEVICES, NB_CLOSED}},
    {"device-memory", "SIZE", NB_VALUE_SIZE, AT(device.memory_limit_bytes),
     (DEVICE & ~SELFTEST) | PLAN,
     .help = "of each GPU, such as 24GiB; a worker plans against no more than this",
     .required_by = PLAN},
    {"nodes", "N", NB_VALUE_INTEGER, AT(fleet.node_count), PLAN,
     .help = "workers, each with --devices GPUs", .preset = "1", .range = {1, 1024, NB_CLOSED}},
    {"link", "RATE", NB_VALUE_RATE, AT(fleet.link_gigabits_per_second), PLAN,
     .help = "the server's network link", .preset = "10Gbit"},
    {"device-speed", "X", NB_VALUE_REAL, AT(fleet.device_tokens_per_second), PLAN,
     .help = "tokens/s of one GPU, as bench prints it; by default a guess at an H100's",
     .range = {1, 1e7, NB_CLOSED}},
    {"placement", "auto|replicated|sharded|offload", NB_VALUE_CHOICE, AT(device.placement),
     DEVICE & ~SELFTEST,
     .help = "where the base lives; auto takes the fastest that fits", .preset = "auto"},
    {"activations", "auto|keep|recompute", NB_VALUE_CHOICE, AT(device.activations),
     TRAIN | WORKER | BENCH,
     .help = "for the backward pass; auto keeps as many as fit", .preset = "auto"},
    {"cuda-module", "FILE", NB_VALUE_TEXT, AT(device.cuda_module), DEVICE,
     .help = "the CUDA back end; by default libnibble-cuda.so beside the program"},
    {"nccl-timeout", "SECONDS", NB_VALUE_REAL, AT(device.nccl_timeout_seconds), DEVICE & ~GENERATE,
     .help = "to wait for NCCL's start, and for each transfer between GPUs",
     .preset = "60", .range = {0.1, 86400, NB_CLOSED}},
    {"threads", "N", NB_VALUE_INTEGER, AT(device.thread_count), DEVICE | READS_DATA | QUANTIZE | MERGE,
     .help = "threads in each process; by default, its share of all cores",
     .range = {1, 1024, NB_CLOSED}},
    {"cache-dir", "DIR", NB_VALUE_TEXT, AT(cache.folder), DEVICE | SERVER,
     .help = "where packed bases are kept; by default ~/.cache/nibble"},
    {"cache-limit", "SIZE", NB_VALUE_SIZE, AT(cache.limit_bytes), JOB | WORKER | EVAL | GENERATE,
     .help = "past this, bases that are not in use are dropped from it", .preset = "64GiB"},

    {"listen", "HOST:PORT", NB_VALUE_TEXT, AT(listen), SERVER,
     .help = "where to listen; port 0 picks a free one",
     .preset = NB_DEFAULT_ADDRESS, .section = "Network", .is_address = true},
    {"advertise", "HOST:PORT", NB_VALUE_TEXT, AT(advertise), SERVER | CREDENTIALS,
     .help = "the address to put in the access files", .is_address = true},
    {"linger", NULL, NB_VALUE_SWITCH, AT(linger), SERVER,
     .help = "keep answering after the job has ended"},
    {"max-jobs", "N", NB_VALUE_INTEGER, AT(max_jobs), SERVER,
     .help = "without --data: the jobs that run at once, while the rest wait",
     .preset = "8", .range = {1, NB_MOST_JOBS_AT_ONCE, NB_CLOSED}},
    {"max-upload", "SIZE", NB_VALUE_SIZE, AT(max_upload_bytes), SERVER,
     .help = "without --data: the most that a submitted job's files may have", .preset = "16GiB"},
    {"join", "FILE", NB_VALUE_TEXT, AT(connect.file), CONNECT,
     .help = "the server's join.json, admin.json, view.json or user.json"},
    {"job", "NAME", NB_VALUE_TEXT, AT(job_name), STATUS | CONTROL | FETCH,
     .help = "the job, on a server that takes them"},
    {"server", "HOST:PORT", NB_VALUE_TEXT, AT(connect.address), CONNECT,
     .help = "the server's address, in place of the file's", .is_address = true},
    {"insecure", NULL, NB_VALUE_SWITCH, AT(connect.insecure), SERVER | CONNECT,
     .help = "no TLS and no tokens; both sides must say so"},
    {"proxy", "URL", NB_VALUE_TEXT, AT(connect.proxy), CONNECT,
     .help = "an HTTP proxy to reach the server through, such as http://proxy:3128"},
    {"name", "NAME", NB_VALUE_TEXT, AT(name), WORKER | DRAIN | SUBMIT,
     .help = "of the job to submit, or of the worker, which by default has its host and process id",
     .required_by = DRAIN | SUBMIT, .operand_of = DRAIN},
    {"stay", NULL, NB_VALUE_SWITCH, AT(stay), WORKER,
     .help = "when a job ends, wait for the next"},
    {"credentials", "DIR", NB_VALUE_TEXT, AT(credentials), SERVER | CREDENTIALS,
     .help = "a certificate and tokens that several jobs share",
     .required_by = CREDENTIALS, .operand_of = CREDENTIALS},
    {"user", "NAME", NB_VALUE_TEXT, AT(user), CREDENTIALS,
     .help = "add an access file with which this user can submit jobs and control those"},
    {"tls-cert", "FILE", NB_VALUE_TEXT, AT(own_certificate.chain), CREDENTIALS,
     .help = "your own certificate chain, in PEM"},
    {"tls-key", "FILE", NB_VALUE_TEXT, AT(own_certificate.private_key), CREDENTIALS,
     .help = "its private key"},
    {"tls-ca", "FILE", NB_VALUE_TEXT, AT(own_certificate.authority), CREDENTIALS,
     .help = "the root that signed it, unless the chain holds that"},

    {"json", NULL, NB_VALUE_SWITCH, AT(json), STATUS | JOBS | DATA | EVAL | GENERATE | BENCH | PLAN,
     .help = "print JSON", .section = "General"},
    {"from", "FILE", NB_VALUE_TEXT, AT(foreign_job), IMPORT,
     .help = "a job of Axolotl or LlamaFactory", .required_by = IMPORT, .operand_of = IMPORT},
    {"config", "FILE", NB_VALUE_TEXT, AT(config), EVERY,
     .help = "a YAML file of options", .operand_of = SUBMIT},
};
/* clang-format on */

static const char *const sections[] = {"Model",       "Data",       "Adapter", "Training",
                                       "Preferences", "Evaluation", "Output",  "Watching",
                                       "Generating",  "Devices",    "Network", "General"};

nb_option nb_option_table[NB_MAX_OPTIONS];
size_t nb_option_count;

static unsigned commands_for(unsigned uses)
{
    static const unsigned pairs[][2] = {
        {NB_FOR_DATA, DATA},         {NB_FOR_EVAL, EVAL},         {NB_FOR_GENERATE, GENERATE},
        {NB_FOR_QUANTIZE, QUANTIZE}, {NB_FOR_MERGE, MERGE},       {NB_FOR_PLAN, PLAN},
        {NB_FOR_BENCH, BENCH},       {NB_FOR_SELFTEST, SELFTEST},
    };
    unsigned commands = 0;
    for (size_t i = 0; i < NB_COUNT(pairs); i++)
        if (uses & pairs[i][0])
            commands |= pairs[i][1];
    return commands;
}

static nb_option option_for(const nb_setting *setting)
{
    return (nb_option){
        .name = setting->name,
        .value = setting->value,
        .type = setting->type,
        .offset = AT(job) + setting->offset,
        .commands = JOB | SUBMIT | commands_for(setting->uses),
        .help = setting->help,
        .preset = setting->preset,
        .required_by =
            (setting->is_required ? TRAIN | SUBMIT : 0) | commands_for(setting->required_for),
        .range = setting->range,
        .section = setting->section,
        .setting = setting,
    };
}

/* Under each heading, the job's settings come first. */
__attribute__((constructor)) static void fill_table(void)
{
    size_t row_count = nb_setting_count + NB_COUNT(own_options);
    NB_ASSERT(row_count <= NB_MAX_OPTIONS);
    for (size_t s = 0; s < NB_COUNT(sections); s++) {
        size_t first = nb_option_count;
        bool is_under_it = false;
        for (size_t i = 0; i < row_count; i++) {
            nb_option option = i < nb_setting_count ? option_for(&nb_setting_table[i])
                                                    : own_options[i - nb_setting_count];
            if (option.section)
                is_under_it = strcmp(option.section, sections[s]) == 0;
            option.section = nb_option_count == first ? sections[s] : NULL;
            if (is_under_it)
                nb_option_table[nb_option_count++] = option;
        }
    }
    NB_ASSERT(nb_option_count == row_count); /* or a row has a heading that `sections` lacks */
}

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
