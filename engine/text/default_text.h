/* The texts that are used when the user names none: the files of share/text. */
#ifndef QUENCH_TEXT_DEFAULT_TEXT_H
#define QUENCH_TEXT_DEFAULT_TEXT_H

#include "engine/text/corpus.h"
#include "engine/text/picker.h"

#define DEFAULT_TEXT_NAME "the bundled text"

/*
 * Offers windows until the picker is full or the text is used up. The files take turns, in
 * proportion to their sizes, and each packs its documents in an order that the seed chooses.
 */
enum quench_status default_text_pick(const struct sample_request *request, struct corpus *corpus,
                                     struct picker *picker, struct notes *notes);
int64_t default_text_bytes(bool evaluation);

#endif
