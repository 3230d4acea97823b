// Probes find out whether two nodes can hand each other packets; src/steer/probe.rs builds them.
//
// The program answers them itself, so an answer also proves that it runs and that it knows the asking node's MAC.
#pragma once
#include "packet.h"

#define PROBE_PORT 9
#define PROBE_MAGIC 0x0100424c524f4f4dull // "MOORLB", 0, version 1

struct probe {
    u64 magic;
    u16 asking, answering; // exchanged in the answer
    u8 kind, zero[3];
};

// Exchanges two neighbouring fields, which leaves every checksum right.
INLINE bool exchange(struct sk_buff *skb, u32 offset, const u32 size) {
    u8 fields[32];
    return !load_bytes(skb, offset, fields, 2 * size) && !store_bytes(skb, offset, fields + size, size, 0) &&
           !store_bytes(skb, offset + size, fields, size, 0);
}

INLINE bool read_probe(struct sk_buff *skb, const struct ip *ip, struct probe *probe) {
    return !load_bytes(skb, ip->payload + 8, probe, sizeof *probe) && le64(probe->magic) == PROBE_MAGIC;
}

INLINE int take_probe(struct sk_buff *skb, const struct ip *ip, const struct probe *probe, bool willing) {
    u32 sender = sender_of(skb);
    if (!sender)
        return TC_DROP;
    if (!probe->asking) {
        struct answer_key key = {skb->ifindex, sender, probe->kind & 3};
        u8 heard = 1;
        map_update(&moorlb_heard_1, &key, &heard, 0);
        return TC_DROP;
    }
    bool turned = willing && !probe->answering && exchange(skb, 0, 6) && exchange(skb, ip->payload + 16, 2) &&
                  (is_ipv6(skb) ? exchange(skb, ETHERNET + 8, 16) : exchange(skb, ETHERNET + 12, 4));
    return turned ? redirect(skb->ifindex, 0) : TC_DROP;
}
