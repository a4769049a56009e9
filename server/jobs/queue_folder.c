#include "server/jobs/queue_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "job/output_layout.h"
#include "rpc/messages/message.h"

#define BASE_FILE ".base.json"
#define RECORD_FILE "job.json"
#define STATUS_FILE "status.pb"

enum { FORMAT_VERSION = 1, MAX_STATUS_BYTES = 1 << 20 };

struct nb_queue_folder {
    char *root, *path;
    int lock;
    json_t *base; /* what BASE_FILE holds, or NULL */
};

static json_t *read_versioned(const char *path, nb_error *err)
{
    json_t *file = nb_json_read(path, 0, err);
    if (!file || json_integer_value(nb_json_get(file, "version")) == FORMAT_VERSION)
        return file;
    nb_fail(err, "%s is damaged or from a newer nibble; run the nibble that wrote it", path);
    json_decref(file);
    return NULL;
}

/* -- The folder -- */

static bool take_lock(nb_queue_folder *q, nb_error *err)
{
    char *path = nb_format("%s/.lock", q->path);
    q->lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    bool ok = q->lock >= 0 || nb_fail_errno(err, "cannot open %s", path);
    if (ok && flock(q->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        ok =
            nb_fail(err, "another server is using %s; stop it or choose another --output", q->root);
    free(path);
    return ok;
}

nb_queue_folder *nb_queue_folder_open(const char *root, nb_error *err)
{
    if (nb_folder_holds(root, NB_METRICS_FILE) && !nb_folder_holds(root, NB_QUEUE_FOLDER)) {
        nb_fail(err,
                "%s is one job's output; add its --data to resume it or, for a server that takes "
                "jobs, choose another --output",
                root);
        return NULL;
    }
    nb_queue_folder *q = nb_alloc(1, sizeof *q);
    size_t length = strlen(root);
    while (length > 1 && root[length - 1] == '/')
        length--;
    q->root = nb_format("%.*s", (int)length, root);
    q->path = nb_format("%s/" NB_QUEUE_FOLDER, q->root);
    q->lock = -1;
    char *server = nb_queue_folder_path(q, BASE_FILE, NULL);
    char *ignore = nb_queue_folder_path(q, ".gitignore", NULL);
    bool ok = nb_make_directories(q->path, err) && take_lock(q, err) &&
              nb_write_file(ignore, "*\n", 2, 0666, err) && nb_sync_folder(q->root, err);
    if (ok && nb_path_exists(server))
        ok = (q->base = read_versioned(server, err)) != NULL;
    free(ignore);
    free(server);
    if (ok) {
        chmod(q->path, 0700); /* not every file system has modes */
        return q;
    }
    nb_queue_folder_free(q);
    return NULL;
}

void nb_queue_folder_free(nb_queue_folder *queue)
{
    if (!queue)
        return;
    if (queue->lock >= 0)
        close(queue->lock);
    json_decref(queue->base);
    free(queue->path);
    free(queue->root);
    free(queue);
}

char *nb_queue_folder_path(const nb_queue_folder *queue, const char *job, const char *inner)
{
    return nb_format("%s/%s%s%s", queue->path, job, inner ? "/" : "", inner ? inner : "");
}

char *nb_queue_folder_output(const nb_queue_folder *queue, const char *job)
{
    return nb_format("%s/%s", queue->root, job);
}

const char *nb_queue_folder_root(const nb_queue_folder *queue)
{
    return queue->root;
}

bool nb_queue_folder_has_output(const nb_queue_folder *queue, const char *job)
{
    char *output = nb_queue_folder_output(queue, job);
    bool is_absent = access(output, F_OK) != 0 && errno == ENOENT;
    free(output);
    return !is_absent || !nb_is_directory(queue->path);
}

static void note_if_result(void *context, const char *name)
{
    bool *has_results = context;
    *has_results |= strcmp(name, NB_METRICS_FILE) != 0 && strcmp(name, NB_TENSORBOARD_FILE) != 0;
}

void nb_queue_folder_clear_claim(const nb_queue_folder *queue, const char *job)
{
    char *output = nb_queue_folder_output(queue, job);
    char *metrics = nb_format("%s/" NB_METRICS_FILE, output);
    struct stat status;
    nb_error ignored;
    bool has_results = false;
    bool has_no_step = stat(metrics, &status) == 0 ? status.st_size == 0 : errno == ENOENT;
    if (has_no_step && !nb_output_is_held(output) &&
        nb_list_folder(output, note_if_result, &has_results, &ignored) && !has_results)
        nb_remove_tree(output, &ignored);
    free(metrics);
    free(output);
}

/* -- The base -- */

const char *nb_queue_folder_commit(const nb_queue_folder *queue, const char *model)
{
    const char *recorded = nb_json_text(queue->base, "model");
    return recorded && strcmp(recorded, model) == 0 ? nb_json_text(queue->base, "commit") : NULL;
}

bool nb_queue_folder_set_base(nb_queue_folder *queue, const char *model, const char *commit,
                              nb_hash weights, bool must_match, nb_error *err)
{
    nb_hash_text hash = nb_hash_hex(weights);
    const char *recorded = nb_json_text(queue->base, "weights"),
               *name = nb_json_text(queue->base, "model");
    if (must_match && recorded && strcmp(recorded, hash.text) != 0)
        return nb_fail(err,
                       "%s has unfinished jobs on other weights, those of %s; give the --model and "
                       "--quant that they began with, or choose another --output",
                       queue->root, name ? name : "another model");
    char *printable = nb_printable_copy(model),
         *path = nb_queue_folder_path(queue, BASE_FILE, NULL);
    json_t *file = json_pack("{si ss ss* ss}", "version", FORMAT_VERSION, "model", printable,
                             "commit", commit, "weights", hash.text);
    bool ok = json_equal(file, queue->base) || nb_json_write(path, file, 0600, err);
    json_decref(file);
    free(path);
    free(printable);
    return ok;
}

/* -- Records -- */

void nb_job_record_free(nb_job_record *record)
{
    json_decref(record->settings);
    json_decref(record->files);
    *record = (nb_job_record){0};
}

typedef struct {
    const nb_queue_folder *queue;
    nb_list *names;
} listing;

static void add_if_recorded(void *context, const char *name)
{
    const listing *l = context;
    char *folder = nb_queue_folder_path(l->queue, name, NULL);
    char *record = nb_queue_folder_path(l->queue, name, RECORD_FILE);
    if (nb_check_name(name, "a job", &(nb_error){0}) && nb_is_directory(folder)) {
        /* In doubt it has one, so that nothing is removed. */
        if (access(record, F_OK) == 0 || errno != ENOENT) {
            nb_list_add(l->names, name, strlen(name));
        } else {
            nb_queue_folder_clear_claim(l->queue, name);
            nb_queue_folder_tidy(l->queue, name, NULL);
        }
    }
    free(record);
    free(folder);
}

bool nb_queue_folder_list(const nb_queue_folder *queue, nb_list *names, nb_error *err)
{
    return nb_list_folder(queue->path, add_if_recorded, &(listing){queue, names}, err);
}

static bool has_lists_of_texts(json_t *object)
{
    const char *key;
    json_t *list;
    json_object_foreach (object, key, list) {
        if (json_array_size(list) == 0)
            return false;
        for (size_t i = 0; i < json_array_size(list); i++)
            if (!json_is_string(json_array_get(list, i)))
                return false;
    }
    return json_is_object(object);
}

static bool parse_record(nb_job_record *record, json_t *file)
{
    const char *user, *inputs, *nonce, *state;
    json_int_t number, value_count;
    json_t *settings, *files;
    if (json_unpack(file, "{ss sI sF so so ss ss sI ss}", "user", &user, "number", &number,
                    "submitted", &record->submitted_unix_seconds, "settings", &settings, "files",
                    &files, "inputs", &inputs, "learner", &nonce, "values", &value_count, "state",
                    &state) != 0 ||
        !has_lists_of_texts(settings) || !has_lists_of_texts(files))
        return false;
    snprintf(record->user, sizeof record->user, "%s", user);
    snprintf(record->inputs, sizeof record->inputs, "%s", inputs);
    record->number = number;
    record->settings = json_incref(settings);
    record->files = json_incref(files);
    record->nonce = strtoull(nonce, NULL, 16);
    record->value_count = value_count;
    record->state = nb_job_state_of(state);
    return record->state == NB_JOB_QUEUED || nb_job_state_is_final(record->state);
}

bool nb_queue_folder_read(const nb_queue_folder *queue, nb_job_record *record, const char *job,
                          nb_error *err)
{
    *record = (nb_job_record){0};
    snprintf(record->name, sizeof record->name, "%s", job);
    char *path = nb_queue_folder_path(queue, job, RECORD_FILE);
    json_t *file = read_versioned(path, err);
    bool ok = file && (parse_record(record, file) || nb_fail(err, "%s is damaged", path));
    if (!ok)
        nb_job_record_free(record);
    json_decref(file);
    free(path);
    return ok;
}

bool nb_queue_folder_write(const nb_queue_folder *queue, const nb_job_record *record, nb_error *err)
{
    char *folder = nb_queue_folder_path(queue, record->name, NULL);
    char *path = nb_queue_folder_path(queue, record->name, RECORD_FILE);
    json_t *file = json_pack(
        "{si ss sI sf sO sO ss so sI ss}", "version", FORMAT_VERSION, "user", record->user,
        "number", (json_int_t)record->number, "submitted", record->submitted_unix_seconds,
        "settings", record->settings, "files", record->files, "inputs", record->inputs, "learner",
        json_sprintf("%" PRIx64, record->nonce), "values", (json_int_t)record->value_count, "state",
        nb_job_state_name(record->state).text);
    bool ok = nb_make_directories(folder, err) && nb_json_write(path, file, 0600, err) &&
              nb_sync_folder(queue->path, err);
    json_decref(file);
    free(path);
    free(folder);
    return ok;
}

typedef struct {
    const nb_queue_folder *queue;
    const nb_job_record *record;
} tidying;

static void remove_inner(const tidying *t, const char *inner)
{
    char *path = nb_queue_folder_path(t->queue, t->record->name, inner);
    nb_remove_tree(path, &(nb_error){0});
    free(path);
}

/* A job that has finished is opened again only to be fetched, which reads no data. */
static void remove_if_unused(void *context, const char *name)
{
    const tidying *t = context;
    const nb_job_record *record = t->record;
    bool is_upload = strncmp(name, "inputs-", strlen("inputs-")) == 0;
    bool is_for_calls = strcmp(name, "calls") == 0 || strcmp(name, "frozen") == 0;
    if ((is_upload && strcmp(name, record->inputs) != 0) ||
        (is_for_calls && record->state == NB_JOB_FINISHED))
        remove_inner(t, name);
    else if (is_upload && record->state == NB_JOB_FINISHED) {
        char *data = nb_format("%s/data", name);
        remove_inner(t, data);
        free(data);
    }
}

void nb_queue_folder_tidy(const nb_queue_folder *queue, const char *job,
                          const nb_job_record *record)
{
    char *folder = nb_queue_folder_path(queue, job, NULL);
    char *path = nb_queue_folder_path(queue, job, RECORD_FILE);
    nb_error ignored;
    if (record) {
        nb_list_folder(folder, remove_if_unused, &(tidying){queue, record}, &ignored);
    } else {
        unlink(path); /* first, so that a kill leaves no job without its files */
        nb_remove_tree(folder, &ignored);
    }
    free(path);
    free(folder);
}

/* -- The last status -- */

Nibble__V1__Status *nb_queue_folder_read_status(const nb_queue_folder *queue, const char *job)
{
    char *path = nb_queue_folder_path(queue, job, STATUS_FILE);
    nb_buffer bytes = {0};
    Nibble__V1__Status *status =
        nb_read_file(&bytes, path, MAX_STATUS_BYTES, &(nb_error){0})
            ? nb_message_parse(&nibble__v1__status__descriptor, (uint8_t *)bytes.data, bytes.size)
            : NULL;
    nb_buffer_free(&bytes);
    free(path);
    return status;
}

void nb_queue_folder_write_status(const nb_queue_folder *queue, const Nibble__V1__Status *status)
{
    char *path = nb_queue_folder_path(queue, status->name, STATUS_FILE);
    uint8_t *bytes = nb_alloc(nibble__v1__status__get_packed_size(status), 1);
    nb_error err;
    if (!nb_write_file(path, bytes, nibble__v1__status__pack(status, bytes), 0600, &err))
        nb_warn("%s", err.message);
    free(bytes);
    free(path);
}
