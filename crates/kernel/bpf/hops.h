// What real traffic shows of the direct path between this node and a peer.
#pragma once
#include "packet.h"

// Whether this node would send a reply to `client` out of another link than the request came in by, or nowhere.
INLINE bool would_stray(struct sk_buff *skb, const struct address *client) {
    struct route_query query = {.family = AF_INET6, .link = skb->ifindex};
    if (is_ipv6(skb)) {
        __builtin_memcpy(query.destination, client, sizeof *client);
    } else {
        query.family = AF_INET;
        query.destination[0] = ipv4_of(client);
    }
    long result = find_route(skb, &query, sizeof query, 0);
    return (result > 0 && result <= NOT_FORWARDED) || query.link != skb->ifindex;
}

// The agent takes the entries out as it reads them.
INLINE void note(struct sk_buff *skb, u32 node, u64 event, const struct address *client) {
    struct hop key = {skb->ifindex, node, is_ipv6(skb)};
    struct seen none = {}, *seen = map_lookup(&moorlb_seen_1, &key);
    if (!seen) {
        map_update(&moorlb_seen_1, &key, &none, ONLY_NEW);
        seen = map_lookup(&moorlb_seen_1, &key);
        if (!seen)
            return;
    }
    __sync_fetch_and_add(&seen->counts[within(event, EVENTS)], 1);
    if (event == TAKEN)
        seen->taken = *client;
    if (event == STRAYED)
        seen->strayed = *client;
}
