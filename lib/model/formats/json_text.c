#include "model/formats/json_text.h"

#include <float.h>
#include <stdlib.h>

char *nb_json_shortest_text(const json_t *value, size_t jansson_flags)
{
    /* Trailing zeros are not printed, so DBL_DIG also serves every real that needs fewer. */
    for (size_t digits = DBL_DIG;; digits++) {
        char *text =
            json_dumps(value, jansson_flags | JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
        NB_ASSERT(text);
        json_t *read_back = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
        bool is_equal = json_equal(read_back, value);
        json_decref(read_back);
        if (is_equal || digits == DBL_DECIMAL_DIG)
            return text;
        free(text);
    }
}
