/* The offloads, which are done here in private memory because the host's word counts for nothing. */
#include <rte_ip.h>
#include <rte_net.h>
#include <rte_tcp.h>
#include <rte_udp.h>

#include "driver.h"

/* The sum of a TCP or UDP segment and its pseudo-header, or -1 if the frame is shorter than IP says. */
static int sum_segment(const struct rte_mbuf *frame, const void *ip, bool is_v4, uint32_t ip_len, uint32_t start,
		       uint8_t protocol)
{
	const struct rte_ipv4_hdr *v4 = ip;
	const struct rte_ipv6_hdr *v6 = ip;
	uint32_t total = is_v4 ? rte_be_to_cpu_16(v4->total_length) : sizeof(*v6) + rte_be_to_cpu_16(v6->payload_len);
	uint32_t sum = is_v4 ? rte_raw_cksum(&v4->src_addr, 8) : rte_raw_cksum(&v6->src_addr, 32);
	uint16_t segment;

	if (total <= ip_len || rte_raw_cksum_mbuf(frame, start, total - ip_len, &segment))
		return -1;
	sum += segment + rte_cpu_to_be_16(protocol) + rte_cpu_to_be_16(total - ip_len);
	return rte_raw_cksum(&sum, sizeof(sum));
}

void inspect_frame(struct rte_mbuf *frame, uint64_t offloads)
{
	struct rte_net_hdr_lens lens = { 0 };
	uint32_t type = rte_net_get_ptype(frame, &lens, RTE_PTYPE_L2_MASK | RTE_PTYPE_L3_MASK | RTE_PTYPE_L4_MASK);
	uint32_t start = lens.l2_len + lens.l3_len;
	const void *ip = rte_pktmbuf_mtod_offset(frame, void *, lens.l2_len);
	bool is_v4 = RTE_ETH_IS_IPV4_HDR(type), is_udp = (type & RTE_PTYPE_L4_MASK) == RTE_PTYPE_L4_UDP;
	bool is_tcp = (type & RTE_PTYPE_L4_MASK) == RTE_PTYPE_L4_TCP;

	frame->packet_type = type;
	if (!(type & RTE_PTYPE_L3_MASK) || start > frame->data_len)
		return;
	if (is_v4 && offloads & RTE_ETH_RX_OFFLOAD_IPV4_CKSUM)
		frame->ol_flags |= rte_ipv4_cksum(ip) ? RTE_MBUF_F_RX_IP_CKSUM_BAD : RTE_MBUF_F_RX_IP_CKSUM_GOOD;

	if (!(is_udp && offloads & RTE_ETH_RX_OFFLOAD_UDP_CKSUM) && !(is_tcp && offloads & RTE_ETH_RX_OFFLOAD_TCP_CKSUM))
		return;
	/* An extension header can change the pseudo-header, and UDP over IPv4 need not have a sum. */
	if (start + sizeof(struct rte_udp_hdr) > frame->data_len || (!is_v4 && lens.l3_len != sizeof(struct rte_ipv6_hdr)) ||
	    (is_v4 && is_udp && !rte_pktmbuf_mtod_offset(frame, struct rte_udp_hdr *, start)->dgram_cksum))
		return;
	if (sum_segment(frame, ip, is_v4, lens.l3_len, start, is_udp ? IPPROTO_UDP : IPPROTO_TCP) == 0xffff)
		frame->ol_flags |= RTE_MBUF_F_RX_L4_CKSUM_GOOD;
	else
		frame->ol_flags |= RTE_MBUF_F_RX_L4_CKSUM_BAD;
}

/* Doing it twice does no harm, since a frame that found no room is offered again. */
bool fill_checksums(struct rte_mbuf *frame)
{
	uint64_t flags = frame->ol_flags, kind = flags & RTE_MBUF_F_TX_L4_MASK;
	uint32_t outer = flags & (RTE_MBUF_F_TX_OUTER_IPV4 | RTE_MBUF_F_TX_OUTER_IPV6) ?
				 frame->outer_l2_len + frame->outer_l3_len : 0;
	uint32_t start = outer + frame->l2_len + frame->l3_len;
	bool is_v4 = !(flags & RTE_MBUF_F_TX_IPV6), is_udp = kind == RTE_MBUF_F_TX_UDP_CKSUM;
	uint32_t at = start + (is_udp ? offsetof(struct rte_udp_hdr, dgram_cksum) : offsetof(struct rte_tcp_hdr, cksum));
	struct rte_ipv4_hdr *ip = rte_pktmbuf_mtod_offset(frame, struct rte_ipv4_hdr *, start - frame->l3_len);
	unaligned_uint16_t *field = rte_pktmbuf_mtod_offset(frame, unaligned_uint16_t *, at);
	int sum;

	if (frame->l3_len < (is_v4 ? sizeof(*ip) : sizeof(struct rte_ipv6_hdr)) || start > frame->data_len ||
	    kind == RTE_MBUF_F_TX_SCTP_CKSUM || (kind && at + sizeof(*field) > frame->data_len))
		return false;
	if (is_v4 && flags & RTE_MBUF_F_TX_IP_CKSUM) {
		ip->hdr_checksum = 0;
		ip->hdr_checksum = ~rte_raw_cksum(ip, frame->l3_len);
	}
	if (!kind)
		return true;
	*field = 0;
	sum = sum_segment(frame, ip, is_v4, frame->l3_len, start, is_udp ? IPPROTO_UDP : IPPROTO_TCP);
	/* To UDP, 0 means that there is no sum. */
	*field = is_udp && sum == 0xffff ? 0xffff : ~sum;
	return sum >= 0;
}
