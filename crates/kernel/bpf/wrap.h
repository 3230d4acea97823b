// What goes into the tunnel: frames that the steer stage or the agent has addressed, and replies that a mark has routed
// here. The program names the peer, and the kernel's VXLAN link does the wrapping.
//
// That link fragments what is too large in IPv4, but not in IPv6. So for an IPv6 peer such a packet is first wrapped in
// IPv4 towards the splitter, a link with a small MTU. The fragments that leave there are wrapped again, as pieces.
#pragma once
#include "hops.h"
#include "tunnel.h"

enum { END_OF_OPTIONS, NO_OPTION, MSS_OPTION };

// Where a SYN has its MSS. The systems in use put it first, or nearly.
#define MOST_OPTIONS 8

INLINE struct end *find_end(u32 node) {
    node |= 1;
    return map_lookup(&moorlb_ends_1, &node);
}

INLINE bool is_mapped(const struct address *address) {
    return !address->half[0] && ((const u32 *)address)[2] == be32(0xffff);
}

// Keeps a connection's segments small enough to be wrapped whole, so that it needs neither fragments nor ICMP.
INLINE void clamp_mss(struct sk_buff *skb, const struct ip *ip, u32 header, u32 room) {
    u16 most = room - (is_ipv6(skb) ? 60 : 40);
    u32 offset = 20;
#pragma nounroll
    for (int count = 0; count < MOST_OPTIONS && offset + 4 <= header; count++) {
        struct {
            u8 kind, length;
            u16 mss;
        } option;
        if (load_bytes(skb, ip->payload + offset, &option, sizeof option) || option.kind == END_OF_OPTIONS)
            return;
        if (option.kind == MSS_OPTION) {
            u16 old = option.mss, new = be16(most);
            if (be16(old) <= most || store_bytes(skb, ip->payload + offset + 2, &new, sizeof new, 0))
                return;
            // At an odd offset the two bytes count the other way round.
            if (offset & 1)
                old = __builtin_bswap16(old), new = __builtin_bswap16(new);
            replace_checksum(skb, ip->payload + 16, old, new, sizeof new);
            return;
        }
        offset += option.kind == NO_OPTION ? 1 : option.length;
    }
}

// Prepares an IP packet for the tunnel, and returns its size on the wire: under GSO, that of each segment.
INLINE u32 prepare(struct sk_buff *skb, const struct ip *ip, u32 room) {
    struct transport tcp;
    u32 header = 8;
    if (ip->part != WHOLE) {
        // The hash picks the outer port, and on different ports a datagram's fragments could overtake its first.
        set_hash(skb, ip->fragment_id | 1);
    } else if (ip->protocol == TCP && !load_bytes(skb, ip->payload, &tcp, 14)) {
        header = (tcp.length >> 4) * 4;
        if (tcp.flags & SYN)
            clamp_mss(skb, ip, header, room);
    }
    return (skb->gso_size ? ip->payload + header + skb->gso_size : skb->len) - ETHERNET;
}

INLINE int wrap(struct sk_buff *skb, u32 to, u32 from, u32 size, const struct end *end) {
    struct envelope envelope = {end->key, from};
    struct tunnel_key outer = {.id = 1, .ttl = 64};
    u64 flags = 0;
    if (is_mapped(&end->address)) {
        outer.remote[0] = be32(ipv4_of(&end->address));
    } else if (size > end->room && from != PIECE) {
        outer.remote[0] = BEYOND_SPLITTER;
        skb->priority = to;
    } else {
        __builtin_memcpy(outer.remote, &end->address, sizeof outer.remote);
        flags = TUNNEL_IN_IPV6;
    }
    // The outer packet would be routed back here.
    skb->mark = 0;
    bool failed = store_bytes(skb, 0, &envelope, 12, 0) || set_tunnel_key(skb, &outer, sizeof outer, flags);
    return failed ? TC_DROP : TC_NEXT;
}

// The node that is to send a reply on: the one by which the flow's last packet entered, or its stand-in.
// LOCAL is this node, and NOWHERE means that the packet is no Service's.
INLINE u32 way_back(struct sk_buff *skb, const struct ip *ip, u64 seed) {
    struct visit visit = {};
    struct place place;
    u32 now = ticks();
    if (ip->part == LATER_FRAGMENT || !read_answer(skb, ip, &visit) || !locate(&place, hash_flow(seed, &visit), now))
        return NOWHERE;
    u32 *known = entry_of(&place), entry = known ? *known : NOWHERE;
    struct end *end = find_end(entry);
    if (end) {
        // The client of a stream may send nothing more.
        if (visit.key.protocol != TCP)
            place.row->until[within(place.way, WAYS)] = now + lifetime(DATAGRAMS);
        // So that the agent checks that node's health.
        if (end->replied != now) {
            end->replied = now;
            note(skb, entry, REPLIED, &visit.client);
        }
        if (end->replies_via == entry)
            return entry;
    }
    struct frontend *frontend = find_frontend(&visit.key);
    // No other node can take a node's own address over.
    if (end)
        return frontend && frontend->flags & FLOATING ? end->replies_via ?: LOCAL : entry;
    return frontend ? LOCAL : NOWHERE;
}

SECTION("classifier/wrap")
int moorlb_wrap(struct sk_buff *skb) {
    struct settings *settings = read_settings();
    struct tunnel *tunnel = read_tunnel();
    struct order order;
    if (!settings || !tunnel || load_bytes(skb, 0, &order, ETHERNET))
        return TC_DROP;
    if (skb->ifindex == tunnel->splitter) {
        u32 to = skb->priority;
        skb->priority = 0;
        return find_end(to) && address_frame(skb, to, PIECE) ? redirect(tunnel->link, 0) : TC_DROP;
    }
    struct ip ip;
    bool is_ip = read_ip(skb, ETHERNET, &ip);
    if (order.magic != le32(ORDER_MAGIC)) {
        u32 to = is_ip ? follow_first(skb, &ip, way_back(skb, &ip, settings->seed), ~settings->seed) : NOWHERE;
        // Such as the link's own multicast reports.
        if (!to)
            return TC_DROP;
        order = (struct order){.to = to, .from = REPLY};
        if (order.to == LOCAL) {
            skb->mark = 0;
            return send_on(skb, &ip, tunnel);
        }
    }
    struct end *end = find_end(order.to);
    if (!end)
        return drop(NO_ROUTE);
    return wrap(skb, order.to, order.from, is_ip ? prepare(skb, &ip, end->room) : skb->len - ETHERNET, end);
}
