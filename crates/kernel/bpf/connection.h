// A TCP connection's state after its SYN. Only the client's side of it passes here.
#pragma once
#include "memory.h"
#include "packet.h"

struct segment {
    u32 sequence; // in the network's byte order
    u32 acknowledged;
    u8 flags;
};

// In steps of 16 MiB. Only a window above 64 MiB lets a connection's numbers jump further.
#define FURTHEST_JUMP 4

INLINE u32 position(const struct segment *segment) {
    return (be32(segment->sequence) >> 24 << 8 | segment->acknowledged >> 24) << POSITION_SHIFT;
}

// Compares the low bytes, which wrap around.
INLINE u64 is_far(u32 one, u32 other) {
    return is_negative(2 * FURTHEST_JUMP - (u64)(u8)(one - other + FURTHEST_JUMP));
}

// Whether the segment cannot belong to the connection. A reset need not have an acknowledgement number to tell by.
INLINE u64 is_foreign(const struct segment *segment, u32 state) {
    u32 last = (state & POSITION) >> POSITION_SHIFT, next = position(segment) >> POSITION_SHIFT;
    u64 can_tell = is_zero((state & OPENING) | (segment->flags & RST)) & (is_zero(last) ^ 1);
    return can_tell & (is_far(last, next) | is_far(last >> 8, next >> 8));
}

// Whether the client has closed the connection, and the segment belongs to another.
INLINE u64 is_past_end(const struct segment *segment, u32 state) {
    return is_foreign(segment, state) & (is_zero(phase(state) ^ ESTABLISHED) ^ 1);
}

INLINE u32 half_closed(u32 acknowledged) { return HALF_CLOSED | acknowledged % (1 << POSITION_SHIFT); }

// The state after a segment without SYN.
INLINE u32 advance(const struct segment *segment, u32 state) {
    if (state == GUESSED || state == PASSED_ON || is_foreign(segment, state))
        return state;
    if (segment->flags & RST)
        return CLOSED | (state & OPENING ? 0 : state & POSITION);
    // The server's FIN counts as one byte. Should it have been data, the next segment sets the state back.
    if (phase(state) == half_closed(segment->acknowledged - 1))
        return CLOSED | position(segment);
    bool is_open = state & OPENING || phase(state) == ESTABLISHED;
    return (is_open && !(segment->flags & FIN) ? ESTABLISHED : half_closed(segment->acknowledged)) | position(segment);
}
