/* The hub's list of a commit's files, which comes in pages. */
#pragma once

#include "base/json.h"
#include "model/hub/http.h"

/* Adds a member for each file to `listing`: its path, and its size and checksums as huggingface_hub
 * caches them. Returns 200 once it has every page. Any other status, or 0, comes with err set. */
int nb_hub_listing_get(json_t *listing, nb_http *http, const char *first_url, nb_error *err);
