/* Model cards: the README.md that the Hugging Face hub shows. A card ends with a checksum of its
 * text, which tells ours from one that a person has edited. */
#pragma once

#include "base/json.h"
#include "model/adapter/adapter.h"
#include "model/export/companions.h"

#define NB_CARD_FILE "README.md"
#define NB_LOSS_PLOT_FILE "loss.svg"

typedef enum { NB_CARD_ADAPTER, NB_CARD_MERGED, NB_CARD_QUANTIZED } nb_card_kind;

/* Borrows everything. */
typedef struct {
    nb_card_kind kind;
    const char *base;     /* a folder or a hub name */
    const char *commit;   /* of a hub model, else NULL */
    const char *summary;  /* a paragraph of Markdown on what the weights are */
    const json_t *record; /* from nb_training_record_format, or NULL */
    nb_tokenizer_texts tokenizer;
} nb_card;

/* Writes the card, any record and tokenizer, and a plot of the record's curves. Equal cards give
 * equal bytes. A card or a plot that is not an unedited one of ours is left as it is. */
bool nb_card_write(const char *folder, const nb_card *card, nb_error *err);
