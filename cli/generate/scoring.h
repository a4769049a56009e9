/* Answers an exam, prints the replies in its order, and logs how many match exactly. */
#pragma once

#include "cli/generate/exam.h"

bool nb_score_exam(nb_exam *exam, nb_answerer *answerer, const nb_chat *chat, bool prints_json,
                   nb_error *err);
