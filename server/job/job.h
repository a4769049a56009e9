/* A job that is being trained: the model, data and adapter that its settings name. */
#pragma once

#include <jansson.h>
#include <pthread.h>

#include "job/references.h"
#include "job/settings.h"
#include "job/trained.h"
#include "model/adapter/adapter.h"
#include "model/adapter/training_record.h"
#include "model/export/companions.h"
#include "model/hub/source.h"
#include "model/shards/cache/shard_cache.h"
#include "server/job/optimizer.h"
#include "tensor/tensor.h"
#include "text/batching/batcher.h"

/* Where a job stands that a client drives. */
typedef struct {
    uint64_t call_count; /* up to the last call that changed the adapter or the optimizer */
    int32_t adam_steps;  /* which a loaded state sets back */
} nb_drive;

/* A copy of the job's state after some step. It owns its arrays. */
typedef struct {
    int32_t step;
    nb_adapter adapter;
    float *moments; /* or NULL */
    nb_best best;
    float *best_values; /* or NULL */
    nb_reference_losses references;
    nb_drive drive;
} nb_job_snapshot;

typedef struct {
    nb_job_settings settings;
    bool is_driven;      /* by a client's calls, so it has no data and no length */
    const char *uploads; /* borrowed; see uploads.h */
    nb_model_source *source;
    nb_model_config config;
    nb_buffer config_json;
    nb_trained *trained;
    nb_tokenizer_texts tokenizer;    /* if the job adds tokens */
    nb_training_record saved_record; /* the checkpoint's, or zeroed */
    nb_hash_text identity;           /* see nb_job_id */
    bool is_resumed;
    json_t *saved_course; /* as the checkpoint has it, or NULL */
    /* Never NB_OBJECTIVE_AUTO. For that it is a guess until the data is loaded. */
    _Atomic nb_objective objective;
    nb_adapter *reference; /* for DPO: the adapter that the job began with */

    /* Unset until the data is loaded, which may take minutes while calls are served. */
    nb_dataset *dataset;
    nb_batcher *batcher;
    nb_dataset *held_out; /* NULL without evaluation, as is its batcher */
    nb_batcher *eval_batcher;
    json_t *course;              /* see course.h */
    nb_training_record findings; /* what the record needs of the data and the base */
    nb_micro_batch_limits limits;
    _Atomic int32_t total_steps; /* lowered to the steps done once the patience is spent */
    const nb_packed_model *base; /* borrowed; NULL until it is packed */
    _Atomic bool is_loaded;      /* from then on, any thread may read the data and the base */

    /* What training changes. One thread at a time does, and holds the lock meanwhile. */
    pthread_mutex_t state_lock;
    int32_t steps_done;
    nb_drive drive;
    nb_adapter *adapter;
    nb_optimizer *optimizer;
    bool spoilt; /* an update was not finite */
    nb_best best;
    float *best_values; /* the adapter's, at that step; NULL without evaluation */
    /* For DPO, the held-out examples last. A training example has its own once its step of the
     * first epoch is finished, and a held-out one once there is a best step. */
    nb_reference_losses references;
    /* A step is finished only once it is evaluated. Until then, this is what gets saved. */
    nb_job_snapshot before_update;
} nb_job;

/* Whether a job that is driven has a use for the setting of this name. */
bool nb_is_learner_setting(const char *name);

/* Does what is quick: all but the data and the base. Borrows the settings' strings. Of a job that
 * resumes, `checkpoint` is the folder and `commit` that of a hub model; else they are NULL. */
nb_job *nb_job_open(const nb_job_settings *settings, const char *checkpoint, const char *commit,
                    int thread_count, nb_error *err);
bool nb_job_load_data(nb_job *job, int thread_count, nb_error *err);
/* In place of that, for a job that is driven. */
void nb_job_set_driven_limits(nb_job *job);
void nb_job_free(nb_job *job); /* accepts NULL */

/* Before the adapter changes: keeps it as the reference, if the job is one of DPO. */
bool nb_job_keep_reference(nb_job *job, nb_error *err);
/* Once the data is loaded and known to be the job's: makes room for the reference losses, unless a
 * checkpoint has brought them. */
bool nb_job_prepare_references(nb_job *job, nb_error *err);

/* Once the base is packed: checks it against the adapter, and completes one that is new. */
bool nb_job_meet_base(nb_job *job, int thread_count, nb_error *err);
/* For any thread: whether the adapter's values are all there. */
bool nb_job_has_adapter(const nb_job *job);

/* Sets the limits, from what the batchers now hold. */
void nb_job_measure_batches(nb_job *job);
/* The steps that these options come to on the job's data. */
double nb_job_length(const nb_job *job, int32_t max_steps, double epochs);
bool nb_job_has_held_out(const nb_job *job); /* examples that are not left out */
bool nb_job_patience_is_spent(const nb_job *job);

/* These three are for any thread, at any time. */
int32_t nb_job_steps_done(nb_job *job);
/* Tells this job from any other. It follows from the settings, the data and the base that the job
 * began with, so it is NULL until a new job is loaded. Borrowed. */
const char *nb_job_id(const nb_job *job);
/* An object with any of "data_commits", "skipped_lines" and "extended_from". The caller owns it. */
json_t *nb_job_course(const nb_job *job);

typedef enum {
    NB_SNAPSHOT_WHOLE,   /* all that a checkpoint needs */
    NB_SNAPSHOT_UPDATED, /* what an update changes: the adapter and the moments */
    NB_SNAPSHOT_ADAPTER, /* only the step and the adapter */
    NB_SNAPSHOT_BEST,    /* likewise, but of the best step, which is 0 if there is none */
} nb_snapshot_kind;

/* Of the last finished step. */
bool nb_job_take_snapshot(nb_job *job, nb_job_snapshot *snapshot, nb_snapshot_kind kind,
                          nb_error *err);
void nb_job_snapshot_free(nb_job_snapshot *snapshot); /* accepts a zeroed struct */
