fn main() -> std::process::ExitCode {
    // glibc keeps freed memory only up to twice the largest block that it has seen freed. Without
    // this it returns each page of a Parquet file to the kernel, and faults it in again for the next.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(4 << 20)));
    walden::cli::main()
}
