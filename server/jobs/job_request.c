#include "server/jobs/job_request.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "job/setting_table.h"

enum {
    MAX_SETTINGS_BYTES = 256 << 10,
    /* At this size a datum fits one message, and so does a lease with all its weights. */
    MAX_LEARNER_TOKENS = 32768,
};

json_t *nb_settings_from_message(Nibble__V1__Setting *const *settings, size_t count, nb_error *err)
{
    json_t *object = json_object();
    size_t size_bytes = 0;
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        const Nibble__V1__Setting *setting = settings[i];
        json_t *values = json_array();
        ok = setting->n_values > 0 && !json_object_get(object, setting->name);
        for (size_t v = 0; ok && v < setting->n_values; v++)
            ok = *setting->values[v] &&
                 json_array_append_new(values, json_string(setting->values[v])) == 0;
        size_bytes += protobuf_c_message_get_packed_size(&setting->base);
        ok = (json_object_set_new(object, setting->name, values) == 0 && ok) ||
             nb_fail(err, "the setting %.64s is given twice, is empty or is not UTF-8",
                     setting->name);
    }
    if (ok && (size_bytes <= MAX_SETTINGS_BYTES ||
               nb_fail(err, "the settings have over %d bytes; shorten them", MAX_SETTINGS_BYTES)))
        return object;
    json_decref(object);
    return NULL;
}

typedef struct {
    nb_job_request *request;
    const char *inputs;
    bool is_stated[NB_MAX_SETTINGS];
} parser;

static const char *keep(parser *p, const char *text)
{
    nb_list *texts = &p->request->texts;
    nb_list_add(texts, text, strlen(text));
    return texts->items[texts->count - 1];
}

static bool add_value(parser *p, const nb_setting *row, const char *text, nb_error *err)
{
    void *field = (char *)&p->request->settings + row->offset;
    bool *is_stated = &p->is_stated[row - nb_setting_table], was_stated = *is_stated;
    *is_stated = true;
    if (nb_value_is_list(row->type)) {
        nb_list_add(field, text, strlen(text));
        return !nb_value_has_pairs(row->type) || strchr(text, '=') ||
               nb_fail(err, "expected NAME=VALUE, not \"%.64s\"", text);
    }
    return was_stated
               ? nb_fail(err, "it takes one value, not a list")
               : nb_value_parse(field, row->type, row->value, row->range, keep(p, text), err);
}

/* `name` may be empty, for the folder itself. */
static bool add_path(parser *p, const nb_setting *row, const char *folder, const char *name,
                     nb_error *err)
{
    char *path = nb_format("%s/%s%s%s", p->inputs, folder, *name ? "/" : "", name);
    bool ok = strchr(name, '/') ? nb_fail(err, "\"%.200s\" is none of the job's files", name)
                                : add_value(p, row, path, err);
    free(path);
    return ok;
}

static bool read_upkeep(nb_upkeep *upkeep, const char *name, const char *text, nb_error *err)
{
    if (strcmp(name, "save-steps") == 0)
        return nb_value_parse(&upkeep->saving.steps, NB_VALUE_INTEGER, NULL,
                              (nb_range){0, INT32_MAX, NB_CLOSED}, text, err);
    if (strcmp(name, "save-seconds") == 0)
        return nb_value_parse(&upkeep->saving.seconds, NB_VALUE_REAL, NULL,
                              (nb_range){0, DBL_MAX, NB_CLOSED}, text, err);
    if (strcmp(name, "audit") == 0)
        return nb_value_parse(&upkeep->audit_fraction, NB_VALUE_REAL, NULL,
                              (nb_range){0, 1, NB_CLOSED}, text, err);
    return nb_fail(err, "this server knows no such setting; nibble submit --help lists them");
}

static bool read_setting(parser *p, const char *name, const char *text, bool is_learner,
                         nb_error *err)
{
    const nb_setting *row = nb_setting_find(name);
    if (!row)
        return read_upkeep(&p->request->upkeep, name, text, err);
    if (is_learner && !nb_is_learner_setting(name))
        return nb_fail(err,
                       "it is for a job with data, and a learner has no use for it; leave it out");
    if (nb_upload_folder_of(name) || row->type == NB_VALUE_PATHS)
        return nb_fail(err, "it names files, which must be uploaded");
    if (strcmp(name, "skip-lines") == 0)
        return add_path(p, row, nb_upload_folder_of("data"), text, err);
    return add_value(p, row, text, err);
}

static bool read_record(parser *p, const nb_job_record *record, nb_error *err)
{
    const char *name;
    json_t *values;
    json_object_foreach (record->settings, name, values)
        for (size_t i = 0; i < json_array_size(values); i++)
            if (!read_setting(p, name, json_string_value(json_array_get(values, i)), record->nonce,
                              err))
                return nb_fail_at(err, "--%.64s", name);
    json_object_foreach (record->files, name, values) {
        const char *folder = nb_upload_folder_of(name);
        if (!folder)
            return nb_fail(err, "--%.64s takes no files", name);
        bool is_folder = strcmp(name, "init-adapter") == 0;
        for (size_t i = 0; i < (is_folder ? 1 : json_array_size(values)); i++)
            if (!add_path(p, nb_setting_find(name), folder,
                          is_folder ? "" : json_string_value(json_array_get(values, i)), err))
                return nb_fail_at(err, "--%s", name);
    }
    return true;
}

/* -- The base -- */

/* The last part of a path or a hub name, for the caller to free. */
static char *last_part(const char *model)
{
    size_t end = strlen(model);
    while (end > 1 && model[end - 1] == '/')
        end--;
    const char *slash = memrchr(model, '/', end), *start = slash ? slash + 1 : model;
    return nb_format("%.*s", (int)(model + end - start), start);
}

/* Two folders of one name may hold different models, so a client's folder must be the very one. A
 * name on the hub is taken for a copy in a folder of that name. */
static bool names_base(const char *model, const nb_base *base)
{
    if (nb_model_source_commit(base->source))
        return strcasecmp(model, base->model) == 0;
    if (*model == '/') {
        char *folder = realpath(base->model, NULL);
        bool is_same = folder && strcmp(model, folder) == 0;
        free(folder);
        return is_same;
    }
    char *given = last_part(model), *own = last_part(base->model);
    bool is_same = strcmp(given, own) == 0;
    free(own);
    free(given);
    return is_same;
}

static bool take_base(parser *p, const nb_base *base, nb_error *err)
{
    nb_job_settings *settings = &p->request->settings;
    if (settings->model && !names_base(settings->model, base))
        return nb_fail(err,
                       "the job is for the model %.200s, but this server holds %.200s; leave out "
                       "--model, or submit it to another server",
                       settings->model, base->model);
    const char *other = NULL;
    if (settings->is_quant_stated && settings->quant != base->quant)
        other = "quant";
    if (settings->precision != NB_PRECISION_AUTO && settings->precision != base->precision)
        other = "precision";
    if (other)
        return nb_fail(
            err,
            "all of this server's jobs share its --%s, and the job asks for another; leave "
            "that out, or submit it to another server",
            other);
    if (settings->model && *settings->model != '/' && !nb_model_source_commit(base->source))
        p->request->assumed_model = settings->model;
    settings->model = base->model;
    settings->quant = base->quant;
    settings->is_quant_stated = true;
    settings->precision = base->precision;
    return true;
}

static bool check_learner(const nb_job_settings *settings, nb_error *err)
{
    return NB_MAX(settings->rows.max_length, settings->batches.micro_batch_tokens) <=
               MAX_LEARNER_TOKENS ||
           nb_fail(err,
                   "a learner's --max-length and --micro-batch-tokens are at most %d; lower them",
                   MAX_LEARNER_TOKENS);
}

bool nb_job_request_parse(nb_job_request *request, const nb_job_record *record, const char *inputs,
                          const nb_base *base, nb_upkeep defaults, nb_error *err)
{
    *request = (nb_job_request){.upkeep = defaults};
    parser p = {.request = request, .inputs = inputs};
    return read_record(&p, record, err) &&
           nb_settings_complete(&request->settings, p.is_stated, err) && take_base(&p, base, err) &&
           (!record->nonce || check_learner(&request->settings, err));
}

void nb_job_request_free(nb_job_request *request)
{
    nb_settings_free(&request->settings);
    nb_list_free(&request->texts);
}
