//! Users' programs on the packet path: classic BPF, checked and compiled to machine code.
