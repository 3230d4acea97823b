// Reading and rewriting headers. Helpers do the access, since a direct write anywhere in the program would make the
// kernel unshare every packet on the link, steered or not.
#pragma once
#include "maps.h"

enum { ETHERNET = 14, ETHER_IPV4 = 0x0800, ETHER_IPV6 = 0x86dd };
enum { HOP_BY_HOP = 0, ICMP = 1, TCP = 6, UDP = 17, ROUTING = 43, FRAGMENT = 44, ICMPV6 = 58, OPTIONS = 60 };
enum { SCTP = 132 };
enum { FIN = 1, SYN = 2, RST = 4, ACK = 16 };
enum { WHOLE, FIRST_FRAGMENT, LATER_FRAGMENT };

struct ip {
    struct address source, destination;
    u32 payload, end; // offsets in the frame
    u32 fragment_id;
    u8 protocol, ttl, part;
};

struct transport {
    u16 source, destination;
    u32 sequence, acknowledged;
    u8 length, flags;
};

INLINE bool is_ipv6(struct sk_buff *skb) { return skb->protocol == be16(ETHER_IPV6); }

INLINE bool has_ports(u8 protocol) { return protocol == TCP || protocol == UDP || protocol == SCTP; }

INLINE bool is_same(const struct address *one, const struct address *other) {
    return !((one->half[0] ^ other->half[0]) | (one->half[1] ^ other->half[1]));
}

INLINE u32 ipv4_of(const struct address *mapped) { return ((const u32 *)mapped)[3]; }

INLINE void map_ipv4(struct address *mapped, u32 address) {
    union {
        u64 half;
        u32 word[2];
    } low = {.half = le64(0xffff0000ull)};
    low.word[1] = address;
    *mapped = (struct address){{0, low.half}};
}

INLINE bool read_ipv4(struct sk_buff *skb, u32 offset, struct ip *ip) {
    struct {
        u8 version_length, service;
        u16 length, id, fragment;
        u8 ttl, protocol;
        u16 checksum;
        u32 source, destination;
    } header;
    if (load_bytes(skb, offset, &header, sizeof header) || header.version_length < 0x45 || header.version_length > 0x4f)
        return false;
    map_ipv4(&ip->source, header.source);
    map_ipv4(&ip->destination, header.destination);
    ip->payload = offset + (header.version_length & 15) * 4;
    ip->end = offset + be16(header.length);
    ip->fragment_id = header.id;
    ip->protocol = header.protocol;
    ip->ttl = header.ttl;
    ip->part = header.fragment & be16(0x1fff) ? LATER_FRAGMENT : header.fragment & be16(0x2000) ? FIRST_FRAGMENT : WHOLE;
    return true;
}

INLINE bool is_extension(u8 kind) {
    return kind == HOP_BY_HOP || kind == ROUTING || kind == OPTIONS || kind == FRAGMENT;
}

INLINE bool read_ipv6(struct sk_buff *skb, u32 offset, struct ip *ip) {
    struct {
        u32 label;
        u16 length;
        u8 next, hop_limit;
        struct address source, destination;
    } header;
    if (load_bytes(skb, offset, &header, sizeof header))
        return false;
    offset += sizeof header;
    *ip = (struct ip){header.source, header.destination, offset, offset + be16(header.length), 0, header.next,
                      header.hop_limit, WHOLE};
    for (int count = 0; count < 3; count++) {
        struct {
            u8 next, length;
            u16 fragment;
            u32 id;
        } extension;
        u8 kind = ip->protocol;
        if (!is_extension(kind))
            break;
        if (load_bytes(skb, ip->payload, &extension, sizeof extension))
            return false;
        ip->protocol = extension.next;
        if (kind == FRAGMENT) {
            ip->payload += sizeof extension;
            ip->fragment_id = extension.id;
            ip->part = extension.fragment & be16(0xfff8) ? LATER_FRAGMENT : FIRST_FRAGMENT;
            break;
        }
        ip->payload += (extension.length + 1) * 8;
    }
    return true;
}

INLINE bool read_ip(struct sk_buff *skb, u32 offset, struct ip *ip) {
    if (skb->protocol == be16(ETHER_IPV4))
        return read_ipv4(skb, offset, ip);
    return is_ipv6(skb) && read_ipv6(skb, offset, ip);
}

// Whether the host may find ports or TCP flags that this program cannot: behind further extension headers, or in a
// later fragment. No ordinary sender does either (RFC 1858, RFC 7112).
INLINE bool hides_ports(struct sk_buff *skb, const struct ip *ip) {
    if (ip->part == LATER_FRAGMENT)
        return false;
    if (is_ipv6(skb) && is_extension(ip->protocol))
        return true;
    u32 header = ip->protocol == TCP ? sizeof(struct transport) : 8;
    return ip->part == FIRST_FRAGMENT && ip->payload + header > ip->end;
}

// Whether this is an ICMP message that quotes a packet.
INLINE bool is_error(struct sk_buff *skb, const struct ip *ip) {
    u8 type;
    if (ip->protocol != (is_ipv6(skb) ? ICMPV6 : ICMP) || load_bytes(skb, ip->payload, &type, 1))
        return false;
    return is_ipv6(skb) ? type < 128 : type == 3 || type == 11 || type == 12;
}

INLINE bool lower_ttl(struct sk_buff *skb, u8 ttl) {
    if (is_ipv6(skb))
        return !store_bytes(skb, ETHERNET + 7, &ttl, 1, RECOMPUTE_CSUM);
    struct {
        u8 ttl, protocol;
        u16 checksum;
    } fields;
    if (load_bytes(skb, ETHERNET + 8, &fields, sizeof fields))
        return false;
    // RFC 1624: the checksum rises by what the header's sum loses.
    u32 checksum = be16(fields.checksum) + ((u32)(fields.ttl - ttl) << 8);
    fields.checksum = be16((u16)(checksum + (checksum >= 0xffff)));
    fields.ttl = ttl;
    return !store_bytes(skb, ETHERNET + 8, &fields, sizeof fields, 0);
}

// A priority tag is for this node alone, and the switch may refuse it on the way back.
INLINE bool untag(struct sk_buff *skb) { return !skb->vlan_present || !pop_tag(skb); }

// Exchanges two neighbouring fields, which leaves every checksum right.
INLINE bool exchange(struct sk_buff *skb, u32 offset, const u32 size) {
    u8 fields[32];
    return !load_bytes(skb, offset, fields, 2 * size) && !store_bytes(skb, offset, fields + size, size, 0) &&
           !store_bytes(skb, offset + size, fields, size, 0);
}

// The node that sent this frame, or NOWHERE if it came from anyone else.
INLINE u32 sender_of(struct sk_buff *skb) {
    struct sender_key key __attribute__((aligned(8))) = {};
    if (load_bytes(skb, 6, key.mac, sizeof key.mac))
        return NOWHERE;
    u32 *node = map_lookup(&moorlb_macs_1, &key);
    return node ? *node : NOWHERE;
}
