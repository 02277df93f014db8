/* What the parts of the DPDK driver share. */
#pragma once

#include <ethdev_driver.h>

#include "queues.h"

#define RX_CHECKSUMS RTE_ETH_RX_OFFLOAD_CHECKSUM
#define TX_CHECKSUMS (RTE_ETH_TX_OFFLOAD_IPV4_CKSUM | RTE_ETH_TX_OFFLOAD_UDP_CKSUM | RTE_ETH_TX_OFFLOAD_TCP_CKSUM)
#define MAX_SEGMENTS 64

struct counters {
	uint64_t frames, bytes, errors, no_mbuf;
};

struct port {
	struct gangway_pair pairs[GANGWAY_MAX_PAIRS];
	/* 0 while the port is stopped. */
	uint16_t pair_count;
	uint16_t rx_count;
	uint32_t max_frame_len;
	bool finds_types;
	/* The device has broken the protocol, so the link is down until the next start. */
	bool is_broken;
	char *device;
};

struct __rte_cache_aligned queue {
	struct port *port;
	struct counters counters;
	uint64_t offloads;
	uint16_t id;
	/* The rest is for receiving. */
	uint16_t port_id;
	uint16_t next_pair;
	uint16_t room_len;
	struct rte_mempool *pool;
};

uint16_t receive_burst(void *queue, struct rte_mbuf **frames, uint16_t count);
uint16_t send_burst(void *queue, struct rte_mbuf **frames, uint16_t count);

/* Sets the frame's type, and the flags for those of its checksums that are among the offloads. */
void inspect_frame(struct rte_mbuf *frame, uint64_t offloads);
/* Returns false if the headers are not where the mbuf says. */
bool fill_checksums(struct rte_mbuf *frame);
