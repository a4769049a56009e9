/* Tiny models to test with, and the results that tests/compare/record_model.py has stored. */
#pragma once

#include "base/json.h"
#include "model/formats/safetensors.h"
#include "model/shards/packed_model.h"

#define EXPECTED_DIR NB_SOURCE_DIR "/tests/unit/model/expected"

/* A file of EXPECTED_DIR. */
json_t *read_expected(const char *name);

/* A two-layer llama's config.json, with the members of `overrides` replaced. The overrides are a
 * JSON object in which ' stands for ". The caller frees the text. */
char *tiny_config_text(const char *overrides);
bool parse_tiny_config(nb_model_config *config, const char *overrides, nb_error *err);
nb_model_config tiny_config(const char *overrides);
/* Of a whole config.json, in which ' may stand for ". */
nb_model_config whole_config(const char *text);
/* For the "overrides" of a stored case, or its whole "config". */
nb_model_config config_of_case(const json_t *recorded);

/* Writes a file in which ' stands for ". */
void write_json(const char *path, const char *text);

/* Owns the names and data of its tensors. */
typedef struct {
    size_t count;
    nb_tensor_to_write items[64];
} tensor_list;

/* Finite values of varied magnitude, which depend on the name and the type alone. Any type but BF16
 * and F16 gets the bits of F32 values. The caller frees them. */
void *sample_values(const char *name, const char *dtype, int64_t count);

/* Adds a tensor of sample values, in place of any of that name, and returns the values. */
void *set_tensor(tensor_list *list, const char *name, const char *dtype, nb_shape shape);
void remove_tensor(tensor_list *list, const char *name);
/* Every tensor of a model, without the head if it is tied. */
tensor_list model_tensors(const nb_model_config *config, const char *dtype);
/* Writes the file and empties the list. */
void save_tensors(tensor_list *list, const char *path);

/* Views of a packed model's own bytes. The caller frees them. */
nb_model_weights *view_weights(const nb_packed_model *model, const nb_model_config *config);
void assert_same_shards(const nb_packed_model *a, const nb_packed_model *b);

typedef struct {
    char text[65];
} hex_digest;

/* `algorithm` is OpenSSL's name, such as "SHA256". */
hex_digest digest_of(const char *algorithm, const void *data, size_t size_bytes);
/* That the data has the SHA-256 which a stored case holds under `key`. */
void assert_digest(const json_t *recorded, const char *key, const void *data, int64_t size);

/* Packs a model whose first up_proj, which *weight then views, is a stored case's matrix. */
nb_packed_model *pack_recorded_matrix(nb_weight *weight, const json_t *recorded, nb_quant quant);

/* One layer of the set, with bit m for module m, to compare with a constant. */
int modules_in(const nb_module_set *set, int32_t layer);
