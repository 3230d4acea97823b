// Session affinity: which pod a client has. A new client gets the one that nftables would choose.
#pragma once
#include "memory.h"

// As in crates/net/src/affinity.rs.
#define BUCKET_SEED 0x6d6f6f72u

INLINE u32 rotate(u32 word, const int bits) { return word << bits | word >> (32 - bits); }

#define JHASH_MIX(x, y, z, bits) (x -= z, x ^= rotate(z, bits), z += y)
#define JHASH_FINAL(x, y, bits) (x ^= y, x -= rotate(y, bits))

// nftables' `jhash ip saddr mod 256 seed BUCKET_SEED`: Bob Jenkins' lookup3, of which it takes the top bits.
INLINE u32 pod_bucket(const struct address *client, bool ipv6) {
    union {
        struct address address;
        u32 word[4];
    } key = {*client};
    u32 a = 0xdeadbeef + BUCKET_SEED + (ipv6 ? 16 : 4), b = a, c = a;
    if (ipv6) {
        a += key.word[0];
        b += key.word[1];
        c += key.word[2];
        JHASH_MIX(a, b, c, 4);
        JHASH_MIX(b, c, a, 6);
        JHASH_MIX(c, a, b, 8);
        JHASH_MIX(a, b, c, 16);
        JHASH_MIX(b, c, a, 19);
        JHASH_MIX(c, a, b, 4);
    }
    a += le32(key.word[3]);
    JHASH_FINAL(c, b, 14);
    JHASH_FINAL(a, c, 11);
    JHASH_FINAL(b, a, 25);
    JHASH_FINAL(c, b, 16);
    JHASH_FINAL(a, c, 4);
    JHASH_FINAL(b, a, 14);
    JHASH_FINAL(c, b, 24);
    return c >> 24;
}

// The client's pod, which it keeps from `now` for another timeout. Its node is NOWHERE if there is none.
INLINE struct pod keep_pod(const struct frontend *frontend, u64 client, u64 bucket, u64 local_only, u32 now) {
    struct pod_key key = {mix(frontend->service) ^ frontend->flags >> POD_SET_SHIFT};
    struct pod_set *set = map_lookup(&moorlb_sets_1, &key.set);
    if (!set)
        return (struct pod){};
    struct client *known = map_lookup(&moorlb_sticky_1, &client);
    if (known && now <= known->seen + set->timeout) {
        key.pod = known->pod;
        struct pod *pod = map_lookup(&moorlb_pods_1, &key);
        if (pod && (pod->node == LOCAL || !local_only)) {
            if (known->seen != now)
                known->seen = now;
            return *pod;
        }
    }
    key.pod = set->pods[within(local_only, 2)][within(bucket, POD_BUCKETS)];
    struct pod *pod = map_lookup(&moorlb_pods_1, &key);
    if (!pod)
        return (struct pod){};
    struct client chosen = {key.pod, now};
    map_update(&moorlb_sticky_1, &client, &chosen, 0);
    return *pod;
}
