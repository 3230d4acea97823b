// What the programs all read first: the settings, and the flow that a packet belongs to.
#pragma once
#include "connection.h"
#include "memory.h"
#include "packet.h"

// A node whose agent has gone no longer learns of new pods, so it stops inviting new flows well before it expires.
#define UNATTENDED SECONDS(60)

#define VLAN_ID 0xfff

// One packet, described by the flow that it belongs to or, for an ICMP error, is about.
struct visit {
    struct frontend_key key;
    struct address client;
    u16 client_port;
    u8 ttl;
    struct segment tcp;
    u32 link;
    u32 start;     // of the IP header: 0 on a link without Ethernet
    u32 sender;    // the node that has handed it over or, by the tunnel, the entry node
    u32 tunnelled; // not 0 if it has come by the tunnel
    u32 family; // 1 for IPv6
    bool error;
    // Set on the way:
    bool opens;     // the first packet of a new flow
    u32 unfit;      // the flags that rule a peer out for a new flow
    u32 pod_bucket; // under affinity
    struct pod pod; // under affinity, if the packet can open a connection
    u32 priority;   // for nftables, if the packet stays here
};

INLINE u64 hash_flow(u64 seed, const struct visit *visit) {
    u64 ports = (u64)visit->key.protocol << 32 | (u32)be16(visit->key.port) << 16 | be16(visit->client_port);
    return hash_address(hash_address(seed ^ ports, &visit->client), &visit->key.address);
}

// Describes the flow of a packet that is on its way to the client.
INLINE bool read_reply(struct sk_buff *skb, const struct ip *ip, struct visit *visit) {
    u16 ports[2];
    if (ip->part == LATER_FRAGMENT || load_bytes(skb, ip->payload, ports, sizeof ports))
        return false;
    visit->key = (struct frontend_key){ip->source, ports[0], ip->protocol};
    visit->client = ip->destination;
    visit->client_port = ports[1];
    return true;
}

INLINE bool read_visit(struct sk_buff *skb, const struct ip *ip, struct visit *visit) {
    if (has_ports(ip->protocol)) {
        struct transport header = {};
        if (ip->protocol == TCP ? load_bytes(skb, ip->payload, &header, 14) : load_bytes(skb, ip->payload, &header, 4))
            return false;
        visit->key = (struct frontend_key){ip->destination, header.destination, ip->protocol};
        visit->client = ip->source;
        visit->client_port = header.source;
        visit->tcp = (struct segment){header.sequence, be32(header.acknowledged), header.flags};
        return true;
    }
    struct ip quoted;
    visit->error = true;
    return is_error(skb, ip) && read_ip(skb, ip->payload + 8, &quoted) && read_reply(skb, &quoted, visit) &&
           is_same(&quoted.source, &ip->destination);
}

// The same for a reply, or for an ICMP error that a frontend sends about a request.
INLINE bool read_answer(struct sk_buff *skb, const struct ip *ip, struct visit *visit) {
    if (has_ports(ip->protocol))
        return read_reply(skb, ip, visit);
    struct ip quoted;
    u16 ports[2];
    if (!is_error(skb, ip) || !read_ip(skb, ip->payload + 8, &quoted) ||
        load_bytes(skb, quoted.payload, ports, sizeof ports))
        return false;
    visit->key = (struct frontend_key){ip->source, ports[1], quoted.protocol};
    visit->client = ip->destination;
    visit->client_port = ports[0];
    return true;
}

INLINE struct frontend *find_frontend(const struct frontend_key *key) {
    struct frontend *frontend = map_lookup(&moorlb_fronts_1, key);
    if (frontend)
        return frontend;
    const u32 *address = (const u32 *)&key->address;
    struct block_key block = {128 + 32, {address[0], address[1], address[2], address[3]}, 0, key->protocol, key->port};
    struct frontend_key *first = map_lookup(&moorlb_blocks_1, &block);
    return first ? map_lookup(&moorlb_fronts_1, first) : 0;
}

INLINE struct settings *read_settings(void) {
    u32 zero = 0;
    return map_lookup(&moorlb_state_1, &zero);
}

INLINE bool has_expired(const struct settings *settings, u32 now) { return now > settings->renewed + settings->expiry; }

INLINE bool is_attended(const struct settings *settings) { return ticks() <= settings->renewed + UNATTENDED; }

INLINE struct tunnel *read_tunnel(void) {
    u32 zero = 0;
    return map_lookup(&moorlb_tunnel_1, &zero);
}

// VLAN 0 is only a priority.
INLINE bool is_in_a_vlan(struct sk_buff *skb) { return skb->vlan_present * (skb->vlan_tci & VLAN_ID); }

// Where the IP header is, on an uplink.
INLINE u32 start_of(struct sk_buff *skb, const struct tunnel *tunnel) {
    u32 link = skb->ifindex;
    return tunnel->has_raw_links && map_lookup(&moorlb_links_1, &link) ? 0 : ETHERNET;
}
