#include "text/data/known_columns.h"

#include <ctype.h>

static const nb_known_column known_columns[] = {
    {"input_ids", NB_CELL_LIST, .decides_shape = true},
    {"messages", NB_CELL_LIST, .decides_shape = true},
    {"conversations", NB_CELL_LIST, .decides_shape = true},
    {"conversation", NB_CELL_LIST, .decides_shape = true},
    {"prompt", NB_CELL_TEXT_OR_MESSAGES, .decides_shape = true},
    {"completion", NB_CELL_TEXT_OR_MESSAGES, .decides_shape = true},
    {"instruction", NB_CELL_TEXT, .decides_shape = true},
    {"output", NB_CELL_TEXT, .decides_shape = true},
    {"response", NB_CELL_TEXT, .decides_shape = true},
    {"question", NB_CELL_TEXT, .decides_shape = true},
    {"answer", NB_CELL_TEXT, .decides_shape = true},
    {"text", NB_CELL_TEXT, .decides_shape = true},
    {"chosen", NB_CELL_ANSWER, .decides_shape = true},
    {"rejected", NB_CELL_ANSWER, .decides_shape = true},
    {"chosen_response", NB_CELL_ANSWER, .decides_shape = true},
    {"rejected_response", NB_CELL_ANSWER, .decides_shape = true},
    {"preferred_output", NB_CELL_ANSWER, .decides_shape = true},
    {"non_preferred_output", NB_CELL_ANSWER, .decides_shape = true},
    {"labels", NB_CELL_LIST, .decides_shape = false},
    {"history", NB_CELL_LIST, .decides_shape = false},
    {"tools", NB_CELL_LIST, .decides_shape = false},
    {"functions", NB_CELL_LIST, .decides_shape = false},
    {"chat_template_kwargs", NB_CELL_LIST, .decides_shape = false},
    {"input", NB_CELL_TEXT, .decides_shape = false},
    {"context", NB_CELL_TEXT, .decides_shape = false},
    {"reasoning", NB_CELL_TEXT, .decides_shape = false},
    {"reasoning_content", NB_CELL_TEXT, .decides_shape = false},
    {"thinking", NB_CELL_TEXT, .decides_shape = false},
    {"system", NB_CELL_TEXT, .decides_shape = false},
    {"system_prompt", NB_CELL_TEXT, .decides_shape = false},
};

static bool spells(nb_name name, const char *ours)
{
    for (size_t i = 0; i < name.size; i++) {
        int letter = name.text[i] == ' ' ? '_' : tolower((uint8_t)name.text[i]);
        if (!ours[i] || letter != ours[i])
            return false;
    }
    return !ours[name.size];
}

nb_known_column nb_known_column_find(nb_name name)
{
    for (size_t i = 0; i < NB_COUNT(known_columns); i++)
        if (spells(name, known_columns[i].name))
            return known_columns[i];
    return (nb_known_column){0};
}
