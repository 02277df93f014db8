/* The queues of gangway-pmd, from src/lib.rs. A call that fails reports why, and returns -1. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GANGWAY_BURST 32
#define GANGWAY_MAX_PAIRS 128
#define GANGWAY_PLAIN_FRAME_LEN 1536
#define GANGWAY_JUMBO_FRAME_LEN 16000

/* Each queue is for one thread at a time. */
struct gangway_pair {
	struct gangway_receive_queue *rx;
	struct gangway_send_queue *tx;
};

struct gangway_piece {
	const void *start;
	uint32_t len;
	bool is_last;
};

/* The C part supplies this one. */
void gangway_report(const char *text, size_t len);

/* Checks that the device can be opened. Changes mac only if the device has an address. */
int gangway_identify(const char *device, uint8_t mac[6]);
int gangway_open(const char *device, size_t max_frame_len, struct gangway_pair *pairs, uint16_t count);
/* The device is reset with its last pair. */
void gangway_close(struct gangway_pair pair);

/* Returns how many frames wait. */
int gangway_poll(struct gangway_receive_queue *queue, uint32_t lengths[GANGWAY_BURST]);
/* Copies the first of those, at least one, out. Each takes a room, and more if it is longer. */
void gangway_take(struct gangway_receive_queue *queue, size_t frames, void *const *rooms, size_t room_len);
/* Returns how many frames there was room for. */
int gangway_send(struct gangway_send_queue *queue, const struct gangway_piece *pieces, size_t count);
