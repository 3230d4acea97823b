// What the program shares with the agent; src/steer/layout.rs mirrors it.
//
// A new agent takes over each map whose name and sizes it knows. Raise the number in a map's name when its meaning
// changes. Doing so for the flows forgets every connection.
#pragma once
#include "kernel.h"

#define MAP(name, type, key, value, entries, flags) \
    struct map name SECTION("maps") = {type, sizeof(key), sizeof(value), entries, flags}

// Time is counted in ticks of 134 ms, so 32 bits outlast any uptime.
#define TICK_SHIFT 27
#define SECONDS(count) ((u32)((count) * 1000000000ull >> TICK_SHIFT))

// Where a flow goes: one of these, or another node's id.
// With its lowest bit flipped, an id stands for the tunnel there.
enum {
    NOWHERE,
    LOCAL,    // to a pod on this node
    NAT,      // wherever nftables sends it, with SNAT if need be
    HOST,     // not a Service's flow but one of this node's own connections
    UNCHOSEN, // began while the program knew of no pod; nftables refuses it, unless it knows of one
    FIRST_PEER = 16,
};

struct settings {
    u64 seed;    // keeps outsiders from aiming at one row of the flow memory
    s64 renewed; // when the agent was last alive, in ticks
    s64 expiry;  // for how many more the program goes on
};

struct address {
    u64 half[2]; // IPv4 is mapped into IPv6
};

struct frontend_key {
    struct address address;
    u16 port;
    u8 protocol, zero[5];
};

// A range of ports is one frontend, under its first port. Each aligned block of it leads to that key.
struct block_key {
    u32 bits, address[4];
    u8 zero, protocol;
    u16 port;
} __attribute__((aligned(8)));

enum {
    AFFINITY = 1, // a client keeps its pod, and Maglev tables go by its address alone
    FLOATING = 2, // the address can enter at any node, so flows may turn up that nobody here saw begin
    OWN = 4,      // the address is this node's, so the node's own connections can use the same port
    SERVES = 8,   // nftables has a pod on this node
    RELAYS = 16,  // nftables reaches pods on other nodes
    TUNNELS = 32, // a flow that cannot take the direct path that is planned for it may take the tunnel
};

// Under affinity, the flags' bits from here up tell the Service's sets of pods apart.
#define POD_SET_SHIFT 8

#define GENERATIONS 8
#define FALLBACK (GENERATIONS - 1)

struct frontend {
    // The current choice, then earlier ones. Each is the key of a table or, below 2^32, the one place for all flows.
    // The last is the FALLBACK: with SERVES the other nodes' choice while this one is away, else the next node to try.
    u64 choices[GENERATIONS];
    u64 service; // key of the counters
    u32 ranges;  // key of the admitted clients; 0 admits all
    u32 flags;
};

#define BUCKETS 3001
#define MEMBERS 256

// Sized to fit one page together with the kernel's own header. If the top bit of its key is set, it is a Maglev table.
// Otherwise it has the node of each affinity bucket's pod.
struct table {
    u32 members[MEMBERS]; // ends at the first NOWHERE
    u8 buckets[BUCKETS], zero[3];
};

#define POD_BUCKETS 256

// The pod for a new client, by its bucket.
struct pod_set {
    u32 pods[2][POD_BUCKETS]; // among all, and among this node's; 0 if there is none
    u32 timeout;              // in ticks
};

struct pod_key {
    u64 set;
    u32 pod, zero;
};

struct pod {
    u32 node, priority;
};

struct client {
    u32 pod, seen;
};

struct range_key {
    u32 bits, ranges;
    struct address address;
};

struct peer_key {
    u32 link, node;
};

enum {
    ALIVE = 1,          // those below TUNNELLED are set only together with this one
    NO_EGRESS_HOOK = 2, // the link cannot note this node's own UDP flows
    // Each of these is for IPv4, and the next bit for IPv6.
    BROKEN = 4,     // probes show that handshakes do not get there
    SYMMETRIC = 16, // the peer replies to clients by this link, so it can take back a flow for which this node does not
    MARKED = 64,    // a mark routes this node's replies from pool addresses by this link

    TUNNELLED = 256, // packets go by the tunnel, and there are no MACs
};

struct peer {
    u8 macs[12]; // the peer's, then ours: the start of the frame
    u32 flags;
};

struct sender_key {
    u8 mac[6], zero[2];
};

struct answer_key {
    u32 link, node, probe;
};

struct hop {
    u32 link, node, is_ipv6;
};

enum {
    OPENED,    // a TCP connection has been handed to the peer
    COMPLETED, // its client has gone on from its SYN
    UDP_FLOW,  // a UDP flow has been handed to the peer
    TAKEN,     // the peer has handed a TCP connection here, and replies leave by the same link
    STRAYED,   // it has handed a connection or datagram here, and they would not
    REPLIED,   // replies have been due to the peer by the tunnel, in another tick
    EVENTS,
};

struct seen {
    u32 counts[EVENTS];
    struct address taken, strayed; // the last client of each kind
};

struct counters {
    u64 packets, bytes, connections;
};

#define ROWS 16384
#define WAYS 16

struct flow {
    u32 node, state;
};

struct row {
    u32 tags[WAYS];
    u32 until[WAYS];
    struct flow flows[WAYS];
};

// Beside a row: the entry node of each flow whose last packet came by the tunnel.
struct entries {
    u32 nodes[WAYS];
};

// This node's end of the tunnel, and what else all links share.
struct tunnel {
    u64 key, former_key;
    u32 former_until;   // in ticks
    u32 link, splitter; // 0 if there is none
    u32 node;
    u32 mark; // has a packet routed as the tunnel's
    u16 port;
    u8 has_raw_links, has_exits; // spare a lookup
    // Routing rules slow down all of a node's packets, so the agent adds those for replies only once a peer asks.
    u32 is_asked, is_routed;
    struct address addresses[2];
};

// Another node's end. Its key is that node's id with the lowest bit set.
struct end {
    struct address address;
    u64 key;
    u32 room;        // for a packet that is to arrive in one piece
    u32 replies_via; // that node, or another while it is dead; NOWHERE to send them from here
    u32 replied, zero;
};

// Where replies from a pool address leave, if not by the main routing table.
struct exit {
    u32 link;
    struct next_hop gateway;
};

// A bridge's port or, without a bridge, a link whose packets have no Ethernet header.
struct link {
    u32 bridge;
    u8 mac[6], zero[2];
};

// Why the tunnel has dropped a packet.
enum { WRONG_KEY, MALFORMED, NOT_SERVED, NO_ROUTE, DROPS };

#define EARLY_PLACES 256

// A fragment that has overtaken its datagram's first.
struct early_fragment {
    u32 tag, length;
    u8 packet[2040];
};

MAP(moorlb_state_1, MAP_ARRAY, u32, struct settings, 1, 0);
MAP(moorlb_fronts_1, MAP_HASH, struct frontend_key, struct frontend, 131072, NO_PREALLOC);
MAP(moorlb_blocks_1, MAP_LPM_TRIE, struct block_key, struct frontend_key, 65536, NO_PREALLOC);
MAP(moorlb_tables_1, MAP_HASH, u64, struct table, 8192, NO_PREALLOC);
MAP(moorlb_ranges_1, MAP_LPM_TRIE, struct range_key, u8, 65536, NO_PREALLOC);
MAP(moorlb_peers_1, MAP_HASH, struct peer_key, struct peer, 8192, NO_PREALLOC);
MAP(moorlb_macs_1, MAP_HASH, struct sender_key, u32, 8192, NO_PREALLOC);
MAP(moorlb_heard_1, MAP_HASH, struct answer_key, u8, 1024, 0);
MAP(moorlb_seen_1, MAP_HASH, struct hop, struct seen, 1024, 0);
MAP(moorlb_counts_1, MAP_PERCPU_HASH, u64, struct counters, 16384, NO_PREALLOC);
MAP(moorlb_flows_1, MAP_ARRAY, u32, struct row, ROWS, 0);
MAP(moorlb_sets_1, MAP_HASH, u64, struct pod_set, 8192, NO_PREALLOC);
MAP(moorlb_pods_1, MAP_HASH, struct pod_key, struct pod, 65536, NO_PREALLOC);
MAP(moorlb_sticky_1, MAP_LRU_HASH, u64, struct client, 65536, 0);
MAP(moorlb_early_1, MAP_ARRAY, u32, struct early_fragment, EARLY_PLACES, 0);
MAP(moorlb_tunnel_1, MAP_ARRAY, u32, struct tunnel, 1, 0);
MAP(moorlb_ends_1, MAP_HASH, u32, struct end, 8192, NO_PREALLOC);
MAP(moorlb_entry_1, MAP_ARRAY, u32, struct entries, ROWS, 0);
MAP(moorlb_exits_1, MAP_HASH, struct address, struct exit, 16384, NO_PREALLOC);
MAP(moorlb_links_1, MAP_HASH, u32, struct link, 256, NO_PREALLOC);
MAP(moorlb_drops_1, MAP_ARRAY, u32, u64, DROPS, 0);
