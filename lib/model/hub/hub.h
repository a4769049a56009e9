/* A model or a data set on the Hugging Face hub, pinned to one commit and seen through the cache.
 */
#pragma once

#include "base/error.h"
#include "base/list.h"

typedef struct nb_hub_repo nb_hub_repo;

typedef enum { NB_HUB_MODEL, NB_HUB_DATA_SET } nb_hub_kind;

/* Whether the text has the form OWNER/NAME. */
bool nb_is_hub_name(const char *text);

/* If `commit` is NULL, asks the hub for that of `revision`: a branch, a tag or a commit. If it
 * gives none, the one that the cache last saw is taken. */
nb_hub_repo *nb_hub_repo_open(nb_hub_kind kind, const char *name, const char *revision,
                              const char *commit, nb_error *err);
void nb_hub_repo_free(nb_hub_repo *repo); /* accepts NULL */

const char *nb_hub_repo_commit(const nb_hub_repo *repo); /* borrowed */
/* The commit's folder in the cache. Borrowed. */
const char *nb_hub_repo_folder(const nb_hub_repo *repo);
/* Whether only the cache answers, so that a file which is not found may yet exist. */
bool nb_hub_repo_is_offline(const nb_hub_repo *repo);
/* Why the hub was given up, when it was asked for a file that the cache lacks; or NULL. */
const nb_error *nb_hub_repo_outage(const nb_hub_repo *repo);

/* Adds the paths of all its files. The cache keeps them, so the hub is asked once for a commit. */
bool nb_hub_repo_list(nb_hub_repo *repo, nb_list *files, nb_error *err);

/* Brings files into the folder, but none unless the disk has room for all. It is no failure if the
 * commit lacks some. */
bool nb_hub_repo_fetch(nb_hub_repo *repo, const char *const *files, size_t file_count,
                       nb_error *err);
/* The same for files that it lists, so it is a failure if one cannot be had. */
bool nb_hub_repo_fetch_listed(nb_hub_repo *repo, nb_list files, nb_error *err);
/* Brings all files in one of its folders. */
bool nb_hub_repo_fetch_folder(nb_hub_repo *repo, const char *folder, nb_error *err);
