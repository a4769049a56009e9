#include "emulator/gpu/fiber.h"

#ifdef EMULATOR_ASAN
#include <sanitizer/common_interface_defs.h>
#endif

#include "emulator/support/pages.h"

/* Pushes the registers that a callee must preserve, changes stacks, and pops the other fiber's. */
#if defined(__x86_64__)
/* It leaves by a jump, which predicts better than a return to somewhere that did not call. */
__asm__(R"(
    .pushsection .text
    .globl emulator_switch_stack
    .hidden emulator_switch_stack
    .type emulator_switch_stack, @function
    .p2align 4
emulator_switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .size emulator_switch_stack, . - emulator_switch_stack
    .popsection
)");
/* Six registers, the entry, and a null return address, which ends a backtrace. */
constexpr int FIRST_FRAME_WORDS = 8, ENTRY_WORD = 6;
#elif defined(__aarch64__)
/* x30 is the return address. x17 is where to go on: the same, but for a new fiber. */
__asm__(R"(
    .pushsection .text
    .globl emulator_switch_stack
    .hidden emulator_switch_stack
    .type emulator_switch_stack, %function
    .p2align 4
emulator_switch_stack:
    sub sp, sp, #176
    stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]
    stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
    str x30, [sp, #160]
    mov x17, sp
    str x17, [x0]
    mov sp, x1
    ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]
    ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]
    ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
    ldr x17, [sp, #160]
    add sp, sp, #176
    ret x17
    .size emulator_switch_stack, . - emulator_switch_stack
    .popsection
)");
constexpr int FIRST_FRAME_WORDS = 22, ENTRY_WORD = 20;
#else
#error "the emulator's fibers exist for x86-64 and aarch64"
#endif

namespace emulator
{

char *const fiber_stacks = reserve_pages(MAX_FIBERS * FIBER_STACK_BYTES);

fiber make_fiber(unsigned index, void (*entry)())
{
    /* The lowest page stays closed, to catch an overflow. */
    char *bottom = fiber_stacks + index * FIBER_STACK_BYTES + page_bytes();
    size_t size = FIBER_STACK_BYTES - page_bytes();
    set_accessible(bottom, size, true);

    /* Staggered, or every fiber's frames would compete for the same sets of the cache. */
    char *top = bottom + size - size_t(index % 64) * 576;
    auto *frame = reinterpret_cast<uintptr_t *>(top) - FIRST_FRAME_WORDS;
    frame[ENTRY_WORD] = reinterpret_cast<uintptr_t>(entry);
    return {frame, bottom, size, nullptr};
}

#ifdef EMULATOR_ASAN
static fiber *just_left;

void enter_fiber()
{
    __sanitizer_finish_switch_fiber(nullptr, &just_left->stack_bottom, &just_left->stack_bytes);
}

void switch_fiber(fiber &from, const fiber &to)
{
    just_left = &from;
    __sanitizer_start_switch_fiber(&from.fake_stack, to.stack_bottom, to.stack_bytes);
    emulator_switch_stack(&from.stack_pointer, to.stack_pointer);
    __sanitizer_finish_switch_fiber(from.fake_stack, &just_left->stack_bottom,
                                    &just_left->stack_bytes);
}
#endif

} // namespace emulator
