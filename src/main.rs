// Buffers are made on one thread and freed on another, which leaves glibc's arenas holding twice the memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    walden::cli::main()
}
