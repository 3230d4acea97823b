// What comes out of the tunnel. The kernel's VXLAN link has unwrapped it, and wrap.h has the other direction.
//
// The place of the inner frame's MACs holds the receiving node's key, and who the packet is from.
#pragma once
#include "fragments.h"
#include "probe.h"
#include "visit.h"

// In the place of the entry node's id.
enum { REPLY = 1, PIECE };

// The EtherType of the tunnel's probes.
#define ETHER_PROBE 0x88b5

// The splitter's address, 169.254.109.1, and its far end's. See wrap.h.
#define SPLITTER 0xa9fe6d01u
#define BEYOND_SPLITTER 0xa9fe6d02u

struct envelope {
    u64 key;
    u32 from;
    u16 type;
} __attribute__((packed, aligned(8)));

// Asks the program on the tunnel's egress to wrap a frame. It stands where the envelope will.
struct order {
    u32 magic, to, from;
    u16 type;
};

#define ORDER_MAGIC 0x524f4f4du // "MOOR"

struct tunnel_probe {
    u8 kind, is_answer;
};

INLINE int drop(u32 cause) {
    u64 *count = map_lookup(&moorlb_drops_1, &cause);
    if (count)
        __sync_fetch_and_add(count, 1);
    return TC_DROP;
}

INLINE bool address_frame(struct sk_buff *skb, u32 to, u32 from) {
    struct order order = {le32(ORDER_MAGIC), to, from, skb->protocol};
    return !store_bytes(skb, 0, &order, ETHERNET, 0);
}

// Routes a reply to its client, past conntrack and the firewall, as its request has come past them.
INLINE int send_on(struct sk_buff *skb, const struct ip *ip, const struct tunnel *tunnel) {
    struct route_query query = {.family = AF_INET6, .link = skb->ifindex};
    if (is_ipv6(skb)) {
        __builtin_memcpy(query.source, &ip->source, sizeof ip->source);
        __builtin_memcpy(query.destination, &ip->destination, sizeof ip->destination);
    } else {
        query.family = AF_INET;
        query.source[0] = ipv4_of(&ip->source);
        query.destination[0] = ipv4_of(&ip->destination);
    }
    u32 client = query.destination[0] ^ query.destination[2] ^ query.destination[3];
    long result = find_route(skb, &query, sizeof query, 0);
    // Only a VPN link can be too small, and that takes any size.
    bool is_routed = !result || result == NO_NEIGHBOR || result == TOO_BIG;
    struct exit way = {query.link, {query.family}};
    __builtin_memcpy(way.gateway.address, query.destination, sizeof query.destination);
    bool is_neighbor = is_routed && client == (query.destination[0] ^ query.destination[2] ^ query.destination[3]);
    struct exit *exit = tunnel->has_exits && !is_neighbor ? map_lookup(&moorlb_exits_1, &ip->source) : 0;
    if (exit)
        way = *exit;
    else if (!is_routed)
        return drop(NO_ROUTE);
    // With a next hop named, the kernel looks up no route of its own, on which older ones leak the tunnel's metadata.
    return redirect_to_neighbor(way.link, &way.gateway, sizeof way.gateway, 0);
}

INLINE int take_reply(struct sk_buff *skb, const struct settings *settings, const struct tunnel *tunnel) {
    struct ip ip;
    struct visit visit = {};
    if (!read_ip(skb, ETHERNET, &ip) || (ip.part != LATER_FRAGMENT && !read_answer(skb, &ip, &visit)))
        return drop(MALFORMED);
    u32 node = find_frontend(&visit.key) ? LOCAL : NOWHERE;
    struct early early = {};
    // A small last fragment overtakes the others with ease, since those come in pieces.
    if (ip.part != WHOLE)
        node = keep_together(skb, hash_fragment(&ip, settings->seed), ETHERNET, node, &early);
    if (node != LOCAL)
        return ip.part == LATER_FRAGMENT ? TC_DROP : drop(NOT_SERVED);
    if (!early.count)
        return send_on(skb, &ip, tunnel);
    // They all come here again, in their order.
    struct envelope envelope = {tunnel->key, REPLY};
    return store_bytes(skb, 0, &envelope, 12, 0) ? TC_DROP : send_with_early(skb, tunnel->link, TO_INGRESS, early);
}

// Hands a piece to the host, which puts the pieces together and gives the whole to the VXLAN link again.
INLINE int take_piece(struct sk_buff *skb, const struct tunnel *tunnel) {
    struct ip ip;
    u16 ports[2];
    if (is_ipv6(skb) || !read_ip(skb, ETHERNET, &ip) || ip.protocol != UDP || !tunnel->splitter ||
        ipv4_of(&ip.source) != be32(SPLITTER) || ipv4_of(&ip.destination) != be32(BEYOND_SPLITTER))
        return drop(MALFORMED);
    if (ip.part != LATER_FRAGMENT && (load_bytes(skb, ip.payload, ports, sizeof ports) || ports[1] != tunnel->port))
        return drop(MALFORMED);
    // The splitter's MAC is 02:00:00:00:00:00.
    u8 first = 2;
    if (store_bytes(skb, 0, &first, 1, 0) || !exchange(skb, ETHERNET + 12, 4))
        return TC_DROP;
    return redirect(tunnel->splitter, TO_INGRESS);
}

INLINE bool can_reply(struct tunnel *tunnel) {
    if (!tunnel->is_routed)
        tunnel->is_asked = true;
    return tunnel->is_routed;
}

INLINE int take_probe(struct sk_buff *skb, u32 from, bool willing, struct tunnel *tunnel) {
    struct tunnel_probe probe;
    if (load_bytes(skb, ETHERNET, &probe, sizeof probe))
        return drop(MALFORMED);
    if (probe.is_answer)
        return note_answer(skb, from, probe.kind);
    probe.is_answer = true;
    if (!willing || !can_reply(tunnel) || store_bytes(skb, ETHERNET, &probe, sizeof probe, 0) ||
        !address_frame(skb, from, tunnel->node))
        return TC_DROP;
    return redirect(tunnel->link, 0);
}

// Deals with all but a client's packet. For that it returns TC_NEXT, and names the entry node.
INLINE int unwrap(struct sk_buff *skb, const struct settings *settings, struct tunnel *tunnel, u32 *entry) {
    struct envelope envelope, blank = {};
    u32 now = ticks();
    if (has_expired(settings, now))
        return TC_DROP;
    if (load_bytes(skb, 0, &envelope, ETHERNET))
        return drop(MALFORMED);
    if (envelope.key != tunnel->key && (envelope.key != tunnel->former_key || now >= tunnel->former_until))
        return drop(WRONG_KEY);
    // A firewall's log would show the key, and the kernel takes it for a MAC.
    if (skb->vlan_present || store_bytes(skb, 0, &blank, 12, 0) || change_type(skb, PACKET_HOST))
        return drop(MALFORMED);
    if (envelope.from == REPLY)
        return take_reply(skb, settings, tunnel);
    if (envelope.from == PIECE)
        return take_piece(skb, tunnel);
    if (envelope.from < FIRST_PEER)
        return drop(MALFORMED);
    if (skb->protocol == be16(ETHER_PROBE))
        return take_probe(skb, envelope.from, is_attended(settings), tunnel);
    *entry = envelope.from;
    return can_reply(tunnel) ? TC_NEXT : TC_DROP;
}

// On an uplink: whether this is a datagram for the tunnel.
INLINE bool is_wrapped(const struct ip *ip, const struct visit *visit, const struct tunnel *tunnel) {
    return visit->key.port == tunnel->port && ip->protocol == UDP && ip->part == WHOLE &&
           (is_same(&ip->destination, &tunnel->addresses[0]) || is_same(&ip->destination, &tunnel->addresses[1]));
}

// Counts what the VXLAN link is going to drop without a trace.
INLINE int check_wrapping(struct sk_buff *skb, const struct ip *ip) {
    u32 header[2];
    u16 type;
    u32 inner = ip->payload + 16 + ETHERNET;
    bool is_whole = !load_bytes(skb, ip->payload + 8, header, sizeof header) && !load_bytes(skb, inner - 2, &type, 2) &&
                    inner + (type == be16(ETHER_IPV6) ? 40 : 20) <= skb->len;
    if (!is_whole || header[0] != be32(0x08000000) || header[1] & be32(0xff))
        drop(MALFORMED);
    return TC_NEXT;
}
