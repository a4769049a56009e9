#include "server/job/uploads.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

const char *nb_upload_folder_of(const char *setting)
{
    if (strcmp(setting, "data") == 0 || strcmp(setting, "eval-data") == 0)
        return "data";
    if (strcmp(setting, "chat-template") == 0)
        return "template";
    return strcmp(setting, "init-adapter") == 0 ? "adapter" : NULL;
}

void nb_hide_upload_paths(const char *uploads, char *text)
{
    static const char *const folders[] = {"/data/", "/template/", "/"};
    for (char *found; uploads && (found = strstr(text, uploads)); text = found) {
        const char *rest = found + strlen(uploads);
        size_t i = 0;
        while (i < NB_COUNT(folders) && strncmp(rest, folders[i], strlen(folders[i])) != 0)
            i++;
        rest += i < NB_COUNT(folders) ? strlen(folders[i]) : 0;
        memmove(found, rest, strlen(rest) + 1);
    }
}

void nb_hide_upload_paths_in(const char *uploads, json_t *object)
{
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        if (!uploads || !json_is_string(value))
            continue;
        char *text = nb_strdup(json_string_value(value));
        nb_hide_upload_paths(uploads, text);
        json_string_set(value, text);
        free(text);
    }
}
