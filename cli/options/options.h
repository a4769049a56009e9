/* A command's settings, from its flags, the environment and --config, in that order of rank. */
#pragma once

#include "base/log.h"
#include "cli/options/option_table.h"
#include "engine/backend/backend.h"
#include "job/settings.h"
#include "model/shards/cache/shard_cache.h"
#include "rpc/access/access.h"
#include "rpc/access/certificate.h"

#define NB_DEFAULT_ADDRESS "127.0.0.1:7070"
enum { NB_MAX_LOCAL_WORKERS = 256 };

/* Options that the command does not take stay zero, or in `job` have their defaults. */
typedef struct {
    nb_job_settings job;
    double audit_fraction;
    const char *output;
    int32_t save_steps;
    double save_seconds;
    bool best;
    const char *adapter, *reference_adapter;
    int32_t shown_count;

    bool watch;
    const char *prometheus, *trace;
    nb_log_format log_format;

    const char *prompt, *system;
    bool raw;
    int32_t max_new_tokens;
    double temperature, top_p;
    int32_t top_k; /* or 0 for all */
    nb_list stops;

    enum { NB_EXPORT_SAFETENSORS, NB_EXPORT_GGUF } format;
    enum { NB_EXPORT_BF16, NB_EXPORT_F16, NB_EXPORT_Q8_0 } gguf_type;
    const char *foreign_job;

    int32_t worker_count;
    nb_device_options device; /* for train, the thread count is that of each worker */
    struct {
        int32_t node_count;
        double link_gigabits_per_second;
        double device_tokens_per_second; /* or 0 */
    } fleet;                             /* that `plan` is asked about */
    nb_shard_cache cache; /* its folder is NULL only if there is no home to default to */
    int thread_count;     /* for this process's own work, such as tokenizing */

    const char *listen, *advertise;
    bool linger;
    int32_t max_jobs;
    size_t max_upload_bytes;
    const char *job_name, *user;
    nb_connect_options connect;
    const char *name;
    bool stay;
    const char *credentials;
    nb_certificate_files own_certificate;

    bool json;
    const char *config;

    /* What the user wrote for each row of the table, or NULL; of a list, only the last part. Owned:
     * the strings above point here. */
    char *stated[NB_MAX_OPTIONS];
    char *default_cache_folder;
} nb_options;

/* `arguments` are those after the command's name, up to a NULL. Whatever the result, the options
 * must be freed. */
bool nb_options_parse(nb_options *options, nb_command_id command, char *const *arguments,
                      nb_error *err);
void nb_options_free(nb_options *options);

/* Whether the user gave the option of this name, in any of the three ways. */
bool nb_option_is_stated(const nb_options *options, const char *name);
