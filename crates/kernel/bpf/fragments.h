// Only a datagram's first fragment has ports, so the others follow it.
//
// One that overtakes it cannot be steered yet. It goes on to this node's own reassembly, and a copy waits here in case
// the first is handed to another node. Forwarding such a datagram from here instead would hide the client.
#pragma once
#include "memory.h"
#include "packet.h"

// The largest datagram makes 54 fragments at IPv6's smallest MTU.
#define MOST_EARLY 56

// The fragments that wait for a datagram's first.
struct early {
    u32 tag, count;
};

INLINE struct early_fragment *find_early(u32 tag, u32 number) {
    u32 index = ((tag >> 1) + number) % EARLY_PLACES;
    return map_lookup(&moorlb_early_1, &index);
}

INLINE bool save_early(struct sk_buff *skb, u32 start, struct early early) {
    struct early_fragment *copy = find_early(early.tag, early.count);
    u64 length = skb->len - start;
    if (!copy || early.count >= MOST_EARLY || length > sizeof copy->packet)
        return false;
    copy->tag = early.tag;
    copy->length = length;
    return !load_bytes(skb, start, copy->packet, within(length - 1, sizeof copy->packet) + 1);
}

// 0 for a packet that is whole. The lowest bit is set for a first fragment.
INLINE u64 hash_fragment(const struct ip *ip, u64 seed) {
    if (ip->part == WHOLE)
        return 0;
    u64 datagram = 1ull << 63 | (u64)ip->protocol << 32 | ip->fragment_id;
    u64 hash = hash_address(hash_address(seed ^ datagram, &ip->source), &ip->destination);
    return (hash & ~1ull) | 1ull << 32 | (ip->part == FIRST_FRAGMENT);
}

// Where a fragment goes, given the `node` chosen for a first one. For that one it also fills `early`.
INLINE u32 keep_together(struct sk_buff *skb, u64 fragment, u32 start, u32 node, struct early *early) {
    struct place place;
    if (!locate(&place, fragment & ~1ull, ticks()))
        return node;
    struct flow seen = recall(&place);
    struct early waiting = {place.tag, seen.state > EARLY_FRAGMENT ? seen.state - EARLY_FRAGMENT : 0};
    u32 state = FRAGMENTS;
    if (fragment & 1)
        *early = waiting;
    else if (seen.state == FRAGMENTS)
        return seen.node;
    else
        state = EARLY_FRAGMENT + waiting.count + save_early(skb, start, waiting);
    remember(&place, node, state, lifetime(FRAGMENTS));
    return node;
}

// The same, where none that is early is sent later. That one gets NOWHERE.
INLINE u32 follow_first(struct sk_buff *skb, const struct ip *ip, u32 node, u64 seed) {
    struct early early;
    return ip->part == WHOLE ? node : keep_together(skb, hash_fragment(ip, seed), ETHERNET, node, &early);
}

// Sends a first fragment out of `link`, and then reuses its frame for each one that has waited.
INLINE int send_with_early(struct sk_buff *skb, u32 link, u64 flags, struct early early) {
    clone_redirect(skb, link, flags);
#pragma nounroll
    for (u32 number = 0; number < MOST_EARLY && number < early.count; number++) {
        struct early_fragment *copy = find_early(early.tag, number);
        // Another datagram has taken the place, so this one is lost.
        if (!copy || copy->tag != early.tag)
            break;
        u64 length = copy->length;
        if (change_tail(skb, ETHERNET + length, 0) ||
            store_bytes(skb, ETHERNET, copy->packet, within(length - 1, sizeof copy->packet) + 1, 0))
            break;
        clone_redirect(skb, link, flags);
    }
    return TC_STOLEN;
}
