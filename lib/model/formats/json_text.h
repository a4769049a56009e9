/* JSON for files that people read too. */
#pragma once

#include "base/json.h"

/* As json_dumps, with the fewest digits with which every real reads back equal. jansson's default
 * would turn 1e-5 into 1.0000000000000001e-5. The caller frees the text. */
char *nb_json_shortest_text(const json_t *value, size_t jansson_flags);
