// Flows that must stay on this node although the steer stage has not seen them begin.
#pragma once
#include "visit.h"

// The answer to a datagram that this node sent from a Service's port looks like a new client. Noting the datagram on
// its way out keeps the answer here.
SECTION("classifier/egress")
int moorlb_own(struct sk_buff *skb) {
    struct ip ip;
    struct visit visit = {};
    struct tunnel *tunnel = read_tunnel();
    if (!tunnel || !read_ip(skb, start_of(skb, tunnel), &ip) || (ip.protocol != UDP && ip.protocol != SCTP) ||
        !read_reply(skb, &ip, &visit))
        return TC_NEXT;
    struct frontend *frontend = find_frontend(&visit.key);
    struct settings *settings = read_settings();
    struct place place;
    if (!frontend || !(frontend->flags & OWN) || !settings ||
        !locate(&place, hash_flow(settings->seed, &visit), ticks()))
        return TC_NEXT;
    // A known flow is a client's, and this is a pod's reply. That pod may be here although the flow has moved on.
    remember(&place, recall(&place).node ?: HOST, DATAGRAMS, lifetime(DATAGRAMS));
    return TC_NEXT;
}

// A flow that nftables forwards already.
struct translated {
    struct frontend_key key;
    struct address client;
    u16 client_port;
    u8 zero[6];
};

// The agent runs this on each such flow, which it writes behind an Ethernet header. It is attached to no link.
SECTION("classifier/keep")
int moorlb_keep(struct sk_buff *skb) {
    struct translated flow;
    struct settings *settings = read_settings();
    if (!settings || load_bytes(skb, ETHERNET, &flow, sizeof flow) || !find_frontend(&flow.key))
        return TC_NEXT;
    struct visit visit = {flow.key, flow.client, flow.client_port};
    struct place place;
    u32 state = flow.key.protocol == TCP ? ESTABLISHED : DATAGRAMS;
    if (locate(&place, hash_flow(settings->seed, &visit), ticks()) && !recall(&place).node)
        remember(&place, NAT, state, lifetime(state));
    return TC_NEXT;
}
