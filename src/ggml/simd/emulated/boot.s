# A boot sector that enters long mode with every vector register enabled, reads the program from the first 4 MiB
# of the hard disk to 1 MiB, and calls it.
    .intel_syntax noprefix
    .code16
    cli
    xor ax, ax
    mov ds, ax
    mov es, ax
    mov al, 2
    out 0x92, al                        # the A20 gate

    mov di, 0x1000                      # three page tables, which map the first 32 MiB to themselves
    mov cx, 0x1800
    xor ax, ax
    rep stosw
    mov word ptr [0x1000], 0x2003
    mov word ptr [0x2000], 0x3003
    mov di, 0x3000
    mov eax, 0x83
1:  mov [di], eax
    add eax, 0x200000
    add di, 8
    cmp di, 0x3080
    jne 1b
    mov eax, 0x1000
    mov cr3, eax

    mov eax, 0x40620                    # PAE, OSFXSR, OSXMMEXCPT, OSXSAVE
    mov cr4, eax
    mov ecx, 0xC0000080
    rdmsr
    or ah, 1                            # long mode
    wrmsr
    mov eax, 0x80000013                 # paging, protection, and a coprocessor
    mov cr0, eax
    lgdt [descriptors]
    ljmp 8, offset long_mode

    .code64
long_mode:
    xor ecx, ecx
    xor edx, edx
    mov eax, 0xE7                       # x87, SSE, AVX, and the three parts of AVX-512
    xsetbv

    mov edi, 0x100000
    xor ebx, ebx
next_sector:
    mov dx, 0x1F2                       # the ATA registers: a count of 1, the sector's number, the drive, and "read"
    mov eax, ebx
    shl eax, 8
    inc eax
    out dx, al
    .rept 3
    inc edx
    shr eax, 8
    out dx, al
    .endr
    .irp value, 0xE0, 0x20
    inc edx
    mov al, \value
    out dx, al
    .endr
1:  in al, dx
    test al, 8                          # the data is ready
    jz 1b
    mov dx, 0x1F0
    mov ecx, 128
    rep insd
    inc ebx
    cmp ebx, 8192
    jne next_sector

    mov esp, 0x2000000
    mov eax, 0x100000
    call rax

descriptors:                            # the null descriptor's room holds the table's own address
    .word 15
    .long descriptors
    .word 0
    .quad 0x00209A0000000000

    .org 510
    .word 0xAA55
