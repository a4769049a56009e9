#include "cli/options/options.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/choice.h"
#include "base/cpu.h"
#include "base/file.h"
#include "base/memory.h"
#include "cli/options/config_file.h"
#include "cli/options/option_hint.h"
#include "rpc/messages/protocol.h"

typedef struct {
    nb_options *options;
    unsigned command; /* as a bit */
    bool in_file[NB_MAX_OPTIONS];
} parser;

static char **stated_text(nb_options *options, const nb_option *option)
{
    return &options->stated[option - nb_option_table];
}

bool nb_option_is_stated(const nb_options *options, const char *name)
{
    return options->stated[nb_option_find(name) - nb_option_table] != NULL;
}

static bool parse_value(nb_options *options, const nb_option *option, const char *text,
                        nb_error *err)
{
    if (option->is_address && !nb_address_host_length(text))
        return nb_fail(err, "expected HOST:PORT, such as 127.0.0.1:7070, not \"%s\"", text);
    return nb_value_parse((char *)options + option->offset, option->type, option->value,
                          option->range, text, err);
}

static bool state(nb_options *options, const nb_option *option, const char *text, nb_error *err)
{
    char **stated = stated_text(options, option);
    free(*stated);
    *stated = nb_strdup(text);
    return parse_value(options, option, *stated, err);
}

/* Whether a source of lower rank may still give this option its value. */
static bool is_open(const parser *p, const nb_option *option)
{
    return option->commands & p->command && !*stated_text(p->options, option);
}

static bool refuse_unknown(const char *kind, const char *dashes, const char *name,
                           unsigned commands, nb_error *err)
{
    const char *meant = nb_option_suggest(name, commands);
    if (meant)
        return nb_fail(err, "unknown %s %s%s; did you mean %s%s?", kind, dashes, name, dashes,
                       meant);
    return nb_fail(err, "unknown %s %s%s; --help lists the options", kind, dashes, name);
}

/* -- Flags -- */

static const nb_option *find_flag(const parser *p, const char *argument, nb_error *err)
{
    char *name = nb_format("%.*s", (int)strcspn(argument + 2, "="), argument + 2);
    const nb_option *option = nb_option_find(name);
    bool taken = option && option->commands & p->command;
    if (!option)
        refuse_unknown("option", "--", name, p->command, err);
    else if (!taken)
        nb_fail(err, "this command does not take --%s; --help lists its options", name);
    free(name);
    return taken ? option : NULL;
}

static bool read_operand(const parser *p, const char *argument, nb_error *err)
{
    for (size_t i = 0; i < nb_option_count; i++) {
        const nb_option *option = &nb_option_table[i];
        if (option->operand_of & p->command && is_open(p, option) && argument[0] != '-')
            return state(p->options, option, argument, err) || nb_fail_at(err, "%s", option->value);
    }
    return nb_fail(err, "unexpected \"%s\"; options start with --, and --help lists them",
                   argument);
}

static bool state_flag(nb_options *options, const nb_option *option, const char *text,
                       nb_error *err)
{
    if (*stated_text(options, option) && !nb_value_is_list(option->type))
        return nb_fail(err, "it is given twice, but takes one value; keep one");
    return state(options, option, text, err);
}

static bool read_flags(const parser *p, char *const *arguments, nb_error *err)
{
    while (*arguments) {
        const char *argument = *arguments++;
        if (strncmp(argument, "--", 2) != 0) {
            if (!read_operand(p, argument, err))
                return false;
            continue;
        }
        const nb_option *option = find_flag(p, argument, err);
        if (!option)
            return false;
        const char *equals = strchr(argument, '='), *text = "true";
        if (equals)
            text = equals + 1;
        else if (option->type != NB_VALUE_SWITCH && *arguments && strncmp(*arguments, "--", 2) != 0)
            text = *arguments++;
        else if (option->type != NB_VALUE_SWITCH)
            return nb_fail(err, "--%s needs a value: %s", option->name, option->value);

        if (!state_flag(p->options, option, text, err))
            return nb_fail_at(err, "--%s", option->name);
    }
    return true;
}

/* -- Variables and the file -- */

/* "NIBBLE_LORA_R". The caller frees it. */
static char *variable_of(const nb_option *option)
{
    char *variable = nb_format("NIBBLE_%s", option->name);
    for (char *c = variable; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
    return variable;
}

/* Other NIBBLE_* variables are no error: Kubernetes makes them for every Service of that name. */
static bool read_variables(const parser *p, nb_error *err)
{
    bool ok = true;
    for (size_t i = 0; ok && i < nb_option_count; i++) {
        char *variable = variable_of(&nb_option_table[i]);
        const char *text = nb_getenv(variable);
        if (text && is_open(p, &nb_option_table[i]))
            ok = state(p->options, &nb_option_table[i], text, err) ||
                 nb_fail_at(err, "%s", variable);
        free(variable);
    }
    return ok;
}

static bool check_kind(const nb_option *option, const nb_config_entry *entry, nb_error *err)
{
    if (entry->kind == NB_CONFIG_MAPPING && !(option && nb_value_has_pairs(option->type)))
        return nb_fail(err, "\"%s\" has nested values; put each option at the top level",
                       entry->key);
    if (!option)
        return refuse_unknown("key", "", entry->key, ~0U, err);
    return entry->kind != NB_CONFIG_SEQUENCE || nb_value_is_list(option->type) ||
           nb_fail(err, "%s takes one value, not a list", entry->key);
}

/* A scalar is read as the flag's text is. An empty mapping is how templates write "none". */
static bool state_entry(nb_options *options, const nb_option *option, const nb_config_entry *entry,
                        nb_error *err)
{
    if (entry->kind == NB_CONFIG_SCALAR)
        return state(options, option, entry->items[0].text, err);
    if (entry->kind == NB_CONFIG_MAPPING && entry->item_count == 0)
        return true;
    nb_list *list = (nb_list *)((char *)options + option->offset);
    for (size_t i = 0; i < entry->item_count; i++) {
        const nb_config_item *item = &entry->items[i];
        if (item->name)
            nb_value_add_pair(list, option->type, item->name, item->text, item->is_quoted);
        else
            nb_value_add_item(list, option->type, item->text);
    }
    if (list->count == 0)
        return nb_fail(err, "the value is empty; give one");
    *stated_text(options, option) = nb_strdup(list->items[list->count - 1]);
    return true;
}

/* Keys of other commands are passed over, so that one file serves `train` and `eval` alike. */
static bool read_entry(void *context, const nb_config_entry *entry, nb_error *err)
{
    parser *p = context;
    const nb_option *option = nb_option_find(entry->key);
    if (!check_kind(option, entry, err))
        return false;
    if (p->in_file[option - nb_option_table])
        return nb_fail(err, "%s is set twice; keep one", entry->key);
    p->in_file[option - nb_option_table] = true;
    if (strcmp(option->name, "config") == 0)
        return nb_fail(err, "a file cannot name another config; merge the two");
    return entry->kind == NB_CONFIG_NULL || !is_open(p, option) ||
           state_entry(p->options, option, entry, err) || nb_fail_at(err, "%s", entry->key);
}

static bool refuse_as_required(const nb_option *option, nb_error *err)
{
    return nb_fail(err, "--%s %s is required: %s", option->name, option->value, option->help);
}

static bool apply_presets(const parser *p, nb_error *err)
{
    for (size_t i = 0; i < nb_option_count; i++) {
        const nb_option *option = &nb_option_table[i];
        if (!is_open(p, option))
            continue;
        if (option->required_by & p->command)
            return refuse_as_required(option, err);
        if (option->preset && !option->setting &&
            !parse_value(p->options, option, option->preset, err))
            return false;
    }
    return true;
}

/* -- What no single option can say -- */

/* A server has either one job and all its settings, or only a base. */
static bool check_server(const nb_options *o, nb_error *err)
{
    bool takes_jobs = o->job.data.count == 0;
    for (size_t i = 0; i < nb_option_count; i++) {
        const nb_option *option = &nb_option_table[i];
        if (!o->stated[i])
            continue;
        if (takes_jobs && option->setting &&
            nb_choice_find("model|quant|precision", option->name) < 0)
            return nb_fail(
                err,
                "--%s belongs to a job, and --data is missing; add that or, for a server "
                "that takes jobs, give --%s to nibble submit",
                option->name, option->name);
        if (!takes_jobs && nb_choice_find("max-jobs|max-upload", option->name) >= 0)
            return nb_fail(err, "--%s is for a server that takes jobs; leave out it or --data",
                           option->name);
    }
    return true;
}

static bool check_combinations(const parser *p, nb_error *err)
{
    const nb_options *o = p->options;
    const nb_option *model = nb_option_find("model");
    bool has_other_base =
        o->adapter || o->job.init_adapter || p->command == 1U << NB_COMMAND_SUBMIT;
    if (is_open(p, model) && !has_other_base)
        return refuse_as_required(model, err);
    if (p->command == 1U << NB_COMMAND_SERVER && !check_server(o, err))
        return false;
    bool connects = nb_option_find("join")->commands & p->command;
    if (connects && !o->connect.file && !(o->connect.address && o->connect.insecure))
        return nb_fail(err,
                       "name the server with --join FILE, or with --server HOST:PORT --insecure");
    if (o->name && strlen(o->name) > NB_MAX_NAME_BYTES)
        return nb_fail(err, "--name has more than %d bytes; shorten it", NB_MAX_NAME_BYTES);
    if (o->credentials && o->connect.insecure)
        return nb_fail(err, "--credentials and --insecure contradict each other; drop one");
    const nb_certificate_files *own = &o->own_certificate;
    if ((own->chain || own->private_key || own->authority) && !(own->chain && own->private_key))
        return nb_fail(err, "a certificate of your own needs both --tls-cert and --tls-key");
    if (o->device.memory_limit_bytes > 0 && o->device.memory_limit_bytes < 1024)
        return nb_fail(err, "--device-memory %zu would be bytes; give a unit, as in %zuGiB",
                       o->device.memory_limit_bytes, o->device.memory_limit_bytes);
    return true;
}

static bool complete_job(nb_options *options, nb_error *err)
{
    bool is_stated[NB_MAX_SETTINGS] = {0};
    for (size_t i = 0; i < nb_option_count; i++)
        if (nb_option_table[i].setting)
            is_stated[nb_option_table[i].setting - nb_setting_table] = options->stated[i] != NULL;
    return nb_settings_complete(&options->job, is_stated, err);
}

static void choose_cache_and_threads(nb_options *o)
{
    if (!o->cache.folder)
        o->cache.folder = o->default_cache_folder = nb_user_cache_path("nibble");
    o->thread_count = o->device.thread_count;
    if (o->thread_count == 0) {
        o->thread_count = nb_cpu_count();
        int share = o->thread_count / NB_MAX(o->worker_count, 1);
        o->device.thread_count = NB_MAX(share, 1);
    }
}

bool nb_options_parse(nb_options *options, nb_command_id command, char *const *arguments,
                      nb_error *err)
{
    *options = (nb_options){0};
    parser p = {.options = options, .command = 1U << command};
    if (!read_flags(&p, arguments, err) || !read_variables(&p, err) ||
        (options->config && !nb_config_file_read(options->config, read_entry, &p, err)) ||
        !apply_presets(&p, err) || !check_combinations(&p, err) || !complete_job(options, err))
        return false;
    choose_cache_and_threads(options);
    return true;
}

void nb_options_free(nb_options *options)
{
    for (size_t i = 0; i < nb_option_count; i++) {
        free(options->stated[i]);
        if (nb_value_is_list(nb_option_table[i].type))
            nb_list_free((nb_list *)((char *)options + nb_option_table[i].offset));
    }
    free(options->default_cache_folder);
}
