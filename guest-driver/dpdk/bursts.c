/* Copies frames between mbufs, which stay in private memory, and the queues. */
#include "driver.h"

#define MAX_PIECES (2 * MAX_SEGMENTS)
#define WANTS_CHECKSUM (RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_L4_MASK)

static uint16_t give_up(struct queue *queue)
{
	queue->counters.errors++;
	__atomic_store_n(&queue->port->is_broken, true, __ATOMIC_RELAXED);
	return 0;
}

static bool is_broken(const struct queue *queue)
{
	return unlikely(__atomic_load_n(&queue->port->is_broken, __ATOMIC_RELAXED));
}

static unsigned int rooms_for(uint32_t len, uint16_t room_len)
{
	return likely(len <= room_len) ? 1 : (len + room_len - 1) / room_len;
}

/* Makes one frame of the next mbufs, and returns those behind them. */
static struct rte_mbuf **chain(struct rte_mbuf **mbufs, uint32_t len, uint16_t room_len)
{
	mbufs[0]->pkt_len = len;
	mbufs[0]->nb_segs = rooms_for(len, room_len);
	for (; len > room_len; len -= room_len, mbufs++) {
		mbufs[0]->data_len = room_len;
		mbufs[0]->next = mbufs[1];
	}
	mbufs[0]->data_len = len;
	return mbufs + 1;
}

static uint16_t receive_from(struct queue *queue, struct gangway_receive_queue *from, struct rte_mbuf **frames,
			     uint16_t most)
{
	struct rte_mbuf *mbufs[MAX_PIECES], **next = mbufs;
	unsigned int count = 0, needed = 0;
	uint32_t lengths[GANGWAY_BURST];
	void *rooms[MAX_PIECES];
	uint16_t kept = 0;
	int waiting = gangway_poll(from, lengths);

	if (waiting <= 0)
		return waiting < 0 ? give_up(queue) : 0;
	while (count < RTE_MIN((uint16_t)waiting, most) && needed <= MAX_PIECES - MAX_SEGMENTS)
		needed += rooms_for(lengths[count++], queue->room_len);
	if (rte_pktmbuf_alloc_bulk(queue->pool, mbufs, needed)) {
		queue->counters.no_mbuf += count;
		return 0;
	}
	for (unsigned int i = 0; i < needed; i++)
		rooms[i] = rte_pktmbuf_mtod(mbufs[i], void *);
	gangway_take(from, count, rooms, queue->room_len);

	for (unsigned int i = 0; i < count; i++) {
		struct rte_mbuf *frame = *next;

		next = chain(next, lengths[i], queue->room_len);
		if (unlikely(lengths[i] < RTE_ETHER_HDR_LEN ||
			     (frame->next && !(queue->offloads & RTE_ETH_RX_OFFLOAD_SCATTER)))) {
			queue->counters.errors++;
			rte_pktmbuf_free(frame);
			continue;
		}
		frame->port = queue->port_id;
		if (queue->port->finds_types || queue->offloads & RX_CHECKSUMS)
			inspect_frame(frame, queue->offloads);
		queue->counters.bytes += lengths[i];
		frames[kept++] = frame;
	}
	queue->counters.frames += kept;
	return kept;
}

/* The host spreads flows over all pairs. If there are more of those, each queue serves several in turn. */
uint16_t receive_burst(void *opaque, struct rte_mbuf **frames, uint16_t count)
{
	struct queue *queue = opaque;
	struct port *port = queue->port;
	uint16_t first = queue->next_pair, taken = 0, more;

	while (taken < count && !is_broken(queue)) {
		more = receive_from(queue, port->pairs[queue->next_pair].rx, frames + taken, count - taken);
		taken += more;
		queue->next_pair += port->rx_count;
		if (queue->next_pair >= port->pair_count)
			queue->next_pair = queue->id;
		if (queue->next_pair == first && more < GANGWAY_BURST)
			break;
	}
	return taken;
}

static bool prepare(const struct queue *queue, struct rte_mbuf *frame)
{
	uint32_t len = frame->data_len;
	unsigned int segments = 1;

	for (const struct rte_mbuf *part = frame->next; part; part = part->next, segments++)
		len += part->data_len;
	return len >= RTE_ETHER_HDR_LEN && len <= queue->port->max_frame_len && segments <= MAX_SEGMENTS &&
	       (!(frame->ol_flags & WANTS_CHECKSUM) || fill_checksums(frame));
}

/* Returns how many frames it is done with. One that cannot be sent is dropped, or it would block the rest. */
static uint16_t send_some(struct queue *queue, struct rte_mbuf **frames, uint16_t most)
{
	struct gangway_piece pieces[MAX_PIECES];
	unsigned int count = 0, used = 0;
	int sent;

	for (; count < most && used <= MAX_PIECES - MAX_SEGMENTS && prepare(queue, frames[count]); count++)
		for (struct rte_mbuf *part = frames[count]; part; part = part->next)
			pieces[used++] = (struct gangway_piece){ rte_pktmbuf_mtod(part, void *), part->data_len, !part->next };
	if (!count) {
		queue->counters.errors++;
		rte_pktmbuf_free(frames[0]);
		return 1;
	}
	sent = gangway_send(queue->port->pairs[queue->id].tx, pieces, used);
	if (sent < 0)
		return give_up(queue);
	for (int i = 0; i < sent; i++)
		queue->counters.bytes += frames[i]->pkt_len;
	queue->counters.frames += sent;
	rte_pktmbuf_free_bulk(frames, sent);
	return sent;
}

uint16_t send_burst(void *queue, struct rte_mbuf **frames, uint16_t count)
{
	uint16_t done = 0, more = 1;

	for (; done < count && more && !is_broken(queue); done += more)
		more = send_some(queue, frames + done, count - done);
	return done;
}
