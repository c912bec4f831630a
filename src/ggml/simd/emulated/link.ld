ENTRY(start)
SECTIONS {
    . = 0x100000;
    .text : { *(.text.start) *(.text .text.*) }
    .data : { *(.rodata .rodata.*) *(.got .got.*) *(.data .data.*) *(.bss .bss.*) }
    /DISCARD/ : { *(.eh_frame*) *(.gcc_except_table*) *(.note*) *(.comment) }
}
