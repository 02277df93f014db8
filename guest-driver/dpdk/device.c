/* The virtual device net_gangway, and all that DPDK asks of it apart from bursts. */
#include <stdlib.h>

#include <ethdev_vdev.h>
#include <rte_kvargs.h>
#include <rte_malloc.h>
#include <rte_version.h>

#include "driver.h"

/* An Ethernet header and two tags. */
#define OVERHEAD (RTE_ETHER_HDR_LEN + 2 * RTE_VLAN_HLEN)

RTE_LOG_REGISTER(log_type, pmd.net.gangway, NOTICE);
#define complain(format, ...) rte_log(RTE_LOG_ERR, log_type, "net_gangway: " format "\n", ##__VA_ARGS__)

void gangway_report(const char *text, size_t len)
{
	complain("%.*s", (int)len, text);
}

static int describe(struct rte_eth_dev *dev __rte_unused, struct rte_eth_dev_info *info)
{
	info->max_mac_addrs = 1;
	info->max_rx_queues = info->max_tx_queues = GANGWAY_MAX_PAIRS;
	info->min_rx_bufsize = GANGWAY_JUMBO_FRAME_LEN / MAX_SEGMENTS;
	info->max_rx_pktlen = GANGWAY_JUMBO_FRAME_LEN;
	info->max_mtu = GANGWAY_JUMBO_FRAME_LEN - OVERHEAD;
	info->tx_desc_lim.nb_seg_max = info->tx_desc_lim.nb_mtu_seg_max = MAX_SEGMENTS;
	info->rx_offload_capa = RX_CHECKSUMS | RTE_ETH_RX_OFFLOAD_SCATTER;
	info->tx_offload_capa = TX_CHECKSUMS | RTE_ETH_TX_OFFLOAD_MULTI_SEGS;
	return 0;
}

/* The device is opened only by start(), when all that it depends on is known. */
static int configure(struct rte_eth_dev *dev __rte_unused)
{
	return 0;
}

static int set_mtu(struct rte_eth_dev *dev, uint16_t mtu)
{
	const struct port *port = dev->data->dev_private;

	if (!port->pair_count || (uint32_t)mtu + OVERHEAD <= port->max_frame_len)
		return 0;
	complain("stop the port before raising its MTU");
	return -EBUSY;
}

/* Only the host filters by address. */
static int set_mac(struct rte_eth_dev *dev __rte_unused, struct rte_ether_addr *mac __rte_unused)
{
	return 0;
}

static int add_queue(void **slot, unsigned int socket, const struct queue *queue)
{
	*slot = rte_malloc_socket("net_gangway", sizeof(*queue), RTE_CACHE_LINE_SIZE, socket);
	if (!*slot)
		return -ENOMEM;
	*(struct queue *)*slot = *queue;
	return 0;
}

static int add_rx_queue(struct rte_eth_dev *dev, uint16_t id, uint16_t size __rte_unused, unsigned int socket,
			const struct rte_eth_rxconf *conf, struct rte_mempool *pool)
{
	return add_queue(&dev->data->rx_queues[id], socket, &(struct queue){
		.port = dev->data->dev_private,
		.offloads = conf->offloads | dev->data->dev_conf.rxmode.offloads,
		.id = id,
		.port_id = dev->data->port_id,
		.room_len = rte_pktmbuf_data_room_size(pool) - RTE_PKTMBUF_HEADROOM,
		.pool = pool,
	});
}

static int add_tx_queue(struct rte_eth_dev *dev, uint16_t id, uint16_t size __rte_unused, unsigned int socket,
			const struct rte_eth_txconf *conf __rte_unused)
{
	return add_queue(&dev->data->tx_queues[id], socket, &(struct queue){ .port = dev->data->dev_private, .id = id });
}

static void free_rx_queue(struct rte_eth_dev *dev, uint16_t id)
{
	rte_free(dev->data->rx_queues[id]);
}

static void free_tx_queue(struct rte_eth_dev *dev, uint16_t id)
{
	rte_free(dev->data->tx_queues[id]);
}

static int update_link(struct rte_eth_dev *dev, int wait __rte_unused)
{
	const struct port *port = dev->data->dev_private;

	return rte_eth_linkstatus_set(dev, &(struct rte_eth_link){
		.link_speed = RTE_ETH_SPEED_NUM_UNKNOWN,
		.link_duplex = RTE_ETH_LINK_FULL_DUPLEX,
		.link_status = port->pair_count && !port->is_broken,
	});
}

static void set_queue_states(struct rte_eth_dev_data *data, uint8_t state)
{
	memset(data->rx_queue_state, state, data->nb_rx_queues);
	memset(data->tx_queue_state, state, data->nb_tx_queues);
}

static int start(struct rte_eth_dev *dev)
{
	struct rte_eth_dev_data *data = dev->data;
	struct port *port = data->dev_private;
	uint16_t pairs = RTE_MAX(data->nb_rx_queues, data->nb_tx_queues);

	for (uint16_t id = 0; id < data->nb_rx_queues; id++) {
		struct queue *queue = data->rx_queues[id];

		if (!queue)
			return -EINVAL;
		if (data->mtu + OVERHEAD > queue->room_len && !(queue->offloads & RTE_ETH_RX_OFFLOAD_SCATTER)) {
			complain("an MTU of %u takes larger mbufs, or the scatter offload", data->mtu);
			return -EINVAL;
		}
		queue->next_pair = id;
	}
	port->max_frame_len = RTE_MAX(GANGWAY_PLAIN_FRAME_LEN, data->mtu + OVERHEAD);
	if (gangway_open(port->device, port->max_frame_len, port->pairs, pairs)) {
		complain("cannot start %s with %u queue pairs", port->device, pairs);
		return -EIO;
	}
	port->pair_count = pairs;
	port->rx_count = data->nb_rx_queues;
	port->is_broken = false;
	set_queue_states(data, RTE_ETH_QUEUE_STATE_STARTED);
	return 0;
}

static int stop(struct rte_eth_dev *dev)
{
	struct port *port = dev->data->dev_private;

	while (port->pair_count)
		gangway_close(port->pairs[--port->pair_count]);
	set_queue_states(dev->data, RTE_ETH_QUEUE_STATE_STOPPED);
	update_link(dev, 0);
	return 0;
}

static int close_port(struct rte_eth_dev *dev)
{
	struct port *port = dev->data->dev_private;

	stop(dev);
	rte_eth_dev_internal_reset(dev);
	free(port->device);
	return 0;
}

/* Adds the queues' counters up, and lists those of the first few. */
static struct counters sum_queues(void **queues, uint16_t count, uint64_t *frames, uint64_t *bytes)
{
	struct counters sum = { 0 };

	for (uint16_t id = 0; id < count; id++) {
		const struct queue *queue = queues[id];

		if (!queue)
			continue;
		sum.frames += queue->counters.frames;
		sum.bytes += queue->counters.bytes;
		sum.errors += queue->counters.errors;
		sum.no_mbuf += queue->counters.no_mbuf;
		if (id < RTE_ETHDEV_QUEUE_STAT_CNTRS) {
			frames[id] = queue->counters.frames;
			bytes[id] = queue->counters.bytes;
		}
	}
	return sum;
}

static int get_stats(struct rte_eth_dev *dev, struct rte_eth_stats *stats)
{
	const struct rte_eth_dev_data *data = dev->data;
	struct counters in = sum_queues(data->rx_queues, data->nb_rx_queues, stats->q_ipackets, stats->q_ibytes);
	struct counters out = sum_queues(data->tx_queues, data->nb_tx_queues, stats->q_opackets, stats->q_obytes);

	stats->ipackets = in.frames;
	stats->ibytes = in.bytes;
	stats->ierrors = in.errors;
	stats->rx_nombuf = in.no_mbuf;
	stats->opackets = out.frames;
	stats->obytes = out.bytes;
	stats->oerrors = out.errors;
	return 0;
}

static void clear_counters(void **queues, uint16_t count)
{
	for (uint16_t id = 0; id < count; id++)
		if (queues[id])
			((struct queue *)queues[id])->counters = (struct counters){ 0 };
}

static int reset_stats(struct rte_eth_dev *dev)
{
	clear_counters(dev->data->rx_queues, dev->data->nb_rx_queues);
	clear_counters(dev->data->tx_queues, dev->data->nb_tx_queues);
	return 0;
}

static const uint32_t types[] = {
	RTE_PTYPE_L2_ETHER, RTE_PTYPE_L2_ETHER_VLAN, RTE_PTYPE_L2_ETHER_QINQ,
	RTE_PTYPE_L3_IPV4, RTE_PTYPE_L3_IPV4_EXT, RTE_PTYPE_L3_IPV6, RTE_PTYPE_L3_IPV6_EXT,
	RTE_PTYPE_L4_FRAG, RTE_PTYPE_L4_TCP, RTE_PTYPE_L4_UDP, RTE_PTYPE_L4_SCTP, RTE_PTYPE_UNKNOWN,
};

#if RTE_VERSION < RTE_VERSION_NUM(24, 3, 0, 0)
static const uint32_t *list_types(struct rte_eth_dev *dev __rte_unused)
{
	return types;
}
#else
static const uint32_t *list_types(struct rte_eth_dev *dev __rte_unused, size_t *count)
{
	*count = RTE_DIM(types) - 1;
	return types;
}
#endif

static int want_types(struct rte_eth_dev *dev, uint32_t mask)
{
	((struct port *)dev->data->dev_private)->finds_types = mask;
	return 0;
}

static const struct eth_dev_ops operations = {
	.dev_infos_get = describe,
	.dev_configure = configure,
	.dev_start = start,
	.dev_stop = stop,
	.dev_close = close_port,
	.mtu_set = set_mtu,
	.mac_addr_set = set_mac,
	.link_update = update_link,
	.rx_queue_setup = add_rx_queue,
	.tx_queue_setup = add_tx_queue,
	.rx_queue_release = free_rx_queue,
	.tx_queue_release = free_tx_queue,
	.stats_get = get_stats,
	.stats_reset = reset_stats,
	.dev_supported_ptypes_get = list_types,
	.dev_ptypes_set = want_types,
};

static int add_port(struct rte_vdev_device *vdev, const char *device, const char *given_mac)
{
	struct rte_ether_addr mac;
	struct rte_eth_dev *dev;
	struct port *port;

	rte_eth_random_addr(mac.addr_bytes);
	if (gangway_identify(device, mac.addr_bytes)) {
		complain("cannot open %s", device);
		return -ENODEV;
	}
	if (given_mac && rte_ether_unformat_addr(given_mac, &mac)) {
		complain("mac=%s is not like 02:00:00:00:00:01", given_mac);
		return -EINVAL;
	}
	dev = rte_eth_vdev_allocate(vdev, sizeof(*port));
	if (!dev)
		return -ENOMEM;
	port = dev->data->dev_private;
	port->finds_types = true;
	dev->data->mac_addrs = rte_malloc("net_gangway", sizeof(mac), 0);
	if (!dev->data->mac_addrs || !(port->device = strdup(device))) {
		rte_eth_dev_release_port(dev);
		return -ENOMEM;
	}
	*dev->data->mac_addrs = mac;
	dev->data->promiscuous = dev->data->all_multicast = 1;
	dev->data->dev_flags |= RTE_ETH_DEV_AUTOFILL_QUEUE_XSTATS;
	dev->dev_ops = &operations;
	dev->rx_pkt_burst = receive_burst;
	dev->tx_pkt_burst = send_burst;
	rte_eth_dev_probing_finish(dev);
	return 0;
}

static int probe(struct rte_vdev_device *vdev)
{
	struct rte_kvargs *keys = rte_kvargs_parse(rte_vdev_device_args(vdev), (const char *[]){ "device", "mac", NULL });
	const char *device = rte_kvargs_get(keys, "device");
	int outcome = -EINVAL;

	if (rte_eal_process_type() != RTE_PROC_PRIMARY)
		complain("only the primary process can use the device");
	else if (!device)
		complain("it takes device=PCI_ADDRESS or device=SOCKET, and perhaps mac=ADDRESS");
	else
		outcome = add_port(vdev, device, rte_kvargs_get(keys, "mac"));
	rte_kvargs_free(keys);
	return outcome;
}

static int remove_port(struct rte_vdev_device *vdev)
{
	struct rte_eth_dev *dev = rte_eth_dev_allocated(rte_vdev_device_name(vdev));

	/* The application may have closed it. */
	return dev ? close_port(dev) ?: rte_eth_dev_release_port(dev) : 0;
}

static struct rte_vdev_driver driver = { .probe = probe, .remove = remove_port };

RTE_PMD_REGISTER_VDEV(net_gangway, driver);
RTE_PMD_REGISTER_PARAM_STRING(net_gangway, "device=<PCI address or socket> mac=<address>");
