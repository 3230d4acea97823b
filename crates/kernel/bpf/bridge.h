// For an uplink that is a bridge. With br_netfilter, a bridge translates a packet before tc on the bridge sees it, and
// then cannot send it back out of the port that it came by.
//
// So this program, on the bridge's ports, lifts the Services' packets straight to the bridge's own link. It does the
// same for other nodes' packets, among which are probes and the replies of the nat path.
// Frames for other MACs pass untouched.
#pragma once
#include "fragments.h"
#include "visit.h"

SECTION("classifier/lift")
int moorlb_lift(struct sk_buff *skb) {
    struct settings *settings = read_settings();
    u32 index = skb->ifindex;
    struct link *port = map_lookup(&moorlb_links_1, &index);
    u16 to[3];
    struct ip ip;
    if (!settings || !port || !port->bridge || is_in_a_vlan(skb) || load_bytes(skb, 0, to, sizeof to))
        return TC_NEXT;
    const u16 *own = (const u16 *)port->mac;
    if (to[0] != own[0] || to[1] != own[1] || to[2] != own[2] || !read_ip(skb, ETHERNET, &ip))
        return TC_NEXT;
    u32 node = sender_of(skb) ? LOCAL : NOWHERE;
    if (!node) {
        struct visit visit = {};
        if (ip.part != LATER_FRAGMENT)
            node = read_visit(skb, &ip, &visit) && find_frontend(&visit.key) ? LOCAL : HOST;
        // The steer stage keeps its own record of the same datagram.
        node = follow_first(skb, &ip, node, ~settings->seed);
    }
    if (node == HOST || has_expired(settings, ticks()))
        return TC_NEXT;
    if (node == LOCAL)
        return redirect(port->bridge, TO_INGRESS);
    // A fragment that has overtaken its first waits for it in both places.
    clone_redirect(skb, port->bridge, TO_INGRESS);
    return TC_NEXT;
}
