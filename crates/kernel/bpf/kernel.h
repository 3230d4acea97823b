// The few parts of Linux's stable eBPF interface that the program uses. Declaring them here keeps the build free of
// kernel headers, and gives the same object on every host.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long s64;
typedef _Bool bool;
enum { false, true };

#define INLINE static inline __attribute__((always_inline))
#define SECTION(name) __attribute__((section(name), used))

// Hides a value's origin from the optimiser, which would otherwise turn arithmetic back into branches.
#define OPAQUE(value) asm volatile("" : "+r"(value))

// `value` if it is below `limit`, else 0. Older verifiers see a bound only in the very register that was compared, and
// the optimiser would use a copy.
#define within(value, limit) \
    ({ \
        u64 bounded = (value); \
        asm volatile("if %0 < %1 goto +1; %0 = 0" : "+r"(bounded) : "i"(limit)); \
        bounded; \
    })

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define be16(value) __builtin_bswap16(value)
#define be32(value) __builtin_bswap32(value)
#define le32(value) (value)
#define le64(value) (value)
#else
#define be16(value) (value)
#define be32(value) (value)
#define le32(value) __builtin_bswap32(value)
#define le64(value) __builtin_bswap64(value)
#endif

// The leading fields of struct __sk_buff.
struct sk_buff {
    u32 len, pkt_type, mark, queue_mapping, protocol, vlan_present, vlan_tci, vlan_proto, priority, ingress_ifindex;
    u32 ifindex, tc_index, cb[5], hash, tc_classid, data, data_end, napi_id, family, remote_ip4, local_ip4;
    u32 remote_ip6[4], local_ip6[4], remote_port, local_port, data_meta;
    u64 flow_keys, tstamp;
    u32 wire_len, gso_segs;
    u64 socket;
    u32 gso_size;
};

// struct bpf_fib_lookup. The answer's link replaces the one that the packet came in by.
struct route_query {
    u8 family, protocol;
    u16 source_port, destination_port, length;
    u32 link, service, source[4], destination[4], vlan;
    u8 macs[12];
};

// struct bpf_redir_neigh.
struct next_hop {
    u32 family, address[4];
};

// struct bpf_tunnel_key, as Linux 5.10 has it. An IPv4 address is in the host's byte order.
struct tunnel_key {
    u32 id, remote[4];
    u8 service, ttl;
    u16 zero;
    u32 label;
};

enum { AF_INET = 2, AF_INET6 = 10 };
// The results from 1 to NOT_FORWARDED mean that there is no route. With those from NO_NEIGHBOR up, there is one.
enum { NOT_FORWARDED = 4, NO_NEIGHBOR = 7, TOO_BIG = 8 };

struct map {
    u32 type, key_size, value_size, max_entries, flags;
};

enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_HASH = 5, MAP_LRU_HASH = 9, MAP_LPM_TRIE = 11 };
enum { NO_PREALLOC = 1 };
enum { ONLY_NEW = 1 };
enum { RECOMPUTE_CSUM = 1 };
enum { PACKET_HOST = 0 };
enum { TO_INGRESS = 1 };
enum { TUNNEL_IN_IPV6 = 1 };

// TC_ACT_UNSPEC rather than TC_ACT_OK, so that the link's other filters still run.
enum { TC_NEXT = -1, TC_DROP = 2, TC_STOLEN = 4 };

static void *(*const map_lookup)(struct map *map, const void *key) = (void *)1;
static long (*const map_update)(struct map *map, const void *key, const void *value, u64 flags) = (void *)2;
static u64 (*const nanoseconds)(void) = (void *)5;
static long (*const store_bytes)(struct sk_buff *skb, u32 offset, const void *from, u32 len, u64 flags) = (void *)9;
static long (*const replace_checksum)(struct sk_buff *skb, u32 offset, u64 from, u64 to, u64 size) = (void *)11;
static long (*const clone_redirect)(struct sk_buff *skb, u32 ifindex, u64 flags) = (void *)13;
static long (*const pop_tag)(struct sk_buff *skb) = (void *)19;
static long (*const set_tunnel_key)(struct sk_buff *skb, struct tunnel_key *key, u32 size, u64 flags) = (void *)21;
static long (*const redirect)(u32 ifindex, u64 flags) = (void *)23;
static long (*const load_bytes)(struct sk_buff *skb, u32 offset, void *to, u32 len) = (void *)26;
static long (*const change_type)(struct sk_buff *skb, u32 type) = (void *)32;
static long (*const change_tail)(struct sk_buff *skb, u32 len, u64 flags) = (void *)38;
static long (*const change_head)(struct sk_buff *skb, u32 len, u64 flags) = (void *)43;
static long (*const set_hash)(struct sk_buff *skb, u32 hash) = (void *)48;
static long (*const find_route)(struct sk_buff *skb, struct route_query *query, int size, u32 flags) = (void *)69;
static long (*const redirect_to_neighbor)(u32 ifindex, struct next_hop *hop, int size, u64 flags) = (void *)152;
