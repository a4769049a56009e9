/* The tensors of one or many safetensors files, by name. A reader takes the tensors that it
 * understands, and then asks for what is left, so that nothing is silently ignored. */
#pragma once

#include "model/formats/safetensors.h"

#define NB_WEIGHTS_FILE "model.safetensors"
#define NB_WEIGHTS_INDEX_FILE "model.safetensors.index.json"

typedef struct nb_tensor_files nb_tensor_files;

/* Whether the folder has a model's weights file, or an index. */
bool nb_folder_holds_model(const char *folder);

/* A model's folder: its one weights file, or else the files that its index lists. */
nb_tensor_files *nb_tensor_files_open_folder(const char *folder, nb_error *err);
nb_tensor_files *nb_tensor_files_open_file(const char *path, nb_error *err);
void nb_tensor_files_free(nb_tensor_files *checkpoint); /* accepts NULL */

/* Lends the open files in turn, and gives NULL past the last. */
const nb_safetensors *nb_tensor_files_at(const nb_tensor_files *checkpoint, size_t index);

/* Lends the tensors in the order of their names, and gives NULL past the last. */
const nb_stored_tensor *nb_tensor_files_tensor_at(const nb_tensor_files *checkpoint, size_t index);

/* Marks a tensor as understood and lends it, or returns NULL if there is none of that name. */
const nb_stored_tensor *nb_tensor_files_take(nb_tensor_files *checkpoint, const char *name);
/* Takes the first tensor that nobody has taken, or returns NULL. */
const nb_stored_tensor *nb_tensor_files_take_leftover(nb_tensor_files *checkpoint);

/* The files that a folder's index lists, as the keys of an object that the caller releases. */
json_t *nb_tensor_files_list(const char *folder, nb_error *err);
