// Probes find out whether two nodes can hand each other packets; src/steer/probe.rs builds them.
//
// The program answers them itself, so an answer also proves that it runs and that it knows the asking node's MAC.
#pragma once
#include "packet.h"

#define PROBE_PORT 9
#define PROBE_MAGIC 0x0100424c524f4f4dull // "MOORLB", 0, version 1

// The bits of an answer's kind.
enum { IN_IPV6 = 2, SEGMENT = 8, AFTER_SYN = 4, DATAGRAM_KINDS = 7, NO_HANDSHAKES = 16 };

struct datagram {
    u64 magic;
    u16 asking, answering; // the answer moves the first to the second, which leaves the checksum right
    u8 kind, zero;
    u16 handshakes; // moved there too, by a program that answers segments
};

INLINE int send_back(struct sk_buff *skb) {
    bool turned = untag(skb) && exchange(skb, 0, 6) &&
                  (is_ipv6(skb) ? exchange(skb, ETHERNET + 8, 16) : exchange(skb, ETHERNET + 12, 4));
    return turned ? redirect(skb->ifindex, 0) : TC_DROP;
}

INLINE int note_answer(struct sk_buff *skb, u32 sender, u32 kind) {
    struct answer_key key = {skb->ifindex, sender, kind};
    u8 heard = 1;
    map_update(&moorlb_heard_1, &key, &heard, 0);
    return TC_DROP;
}

INLINE bool read_datagram(struct sk_buff *skb, const struct ip *ip, struct datagram *datagram) {
    return !load_bytes(skb, ip->payload + 8, datagram, sizeof *datagram) && le64(datagram->magic) == PROBE_MAGIC;
}

INLINE int take_datagram(struct sk_buff *skb, const struct ip *ip, struct datagram *datagram, bool willing) {
    u32 sender = sender_of(skb);
    if (!sender)
        return TC_DROP;
    if (!datagram->asking)
        return note_answer(skb, sender, (datagram->kind & DATAGRAM_KINDS) | (datagram->handshakes ? NO_HANDSHAKES : 0));
    if (!willing || datagram->answering)
        return TC_DROP;
    datagram->answering = datagram->asking + datagram->handshakes;
    datagram->asking = datagram->handshakes = 0;
    return store_bytes(skb, ip->payload + 8, datagram, sizeof *datagram, 0) ? TC_DROP : send_back(skb);
}

// The client that probes pretend to be: 198.19.255.254 or 2001:2::fffe.
INLINE bool is_stranger(const struct address *address) {
    u64 first = le64(address->half[0]), last = le64(address->half[1]);
    return first ? first == 0x02000120 && last == 0xfeffull << 48 : last == 0xfeff13c6ffff0000ull;
}

INLINE bool replace_word(struct sk_buff *skb, u32 header, const u32 offset, u32 word) {
    u32 old;
    return !load_bytes(skb, header + offset, &old, sizeof old) && !replace_checksum(skb, header + 16, old, word, 4) &&
           !store_bytes(skb, header + offset, &word, sizeof word, 0);
}

// From an even port, a SYN gets its SYN-ACK. From an odd one only the ACK after it does, so that the network sees
// what it sees of an entry node: a client's side of the handshake, and nothing in between.
INLINE int take_segment(struct sk_buff *skb, const struct ip *ip, bool willing) {
    struct transport header;
    u32 sender = sender_of(skb);
    if (!sender || load_bytes(skb, ip->payload, &header, sizeof header))
        return TC_DROP;
    if (header.flags == (SYN | ACK))
        return note_answer(skb, sender, SEGMENT | (be16(header.destination) & 1) * AFTER_SYN | is_ipv6(skb) * IN_IPV6);
    if (!willing || header.flags != (be16(header.source) & 1 ? ACK : SYN))
        return TC_DROP;
    // The asking node's SYN has the sequence number 1000, and its ACK acknowledges 1.
    bool turned = exchange(skb, ip->payload, 2) && replace_word(skb, ip->payload, 4, 0) &&
                  replace_word(skb, ip->payload, 8, be32(1001)) &&
                  replace_word(skb, ip->payload, 12, be32(5 << 28 | (SYN | ACK) << 16 | 1000));
    return turned ? send_back(skb) : TC_DROP;
}
