/* Reads a file one batch of rows at a time, on the caller's thread. */
extern "C" {
#include "module.h"
}

#include <arrow/array.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>
#include <parquet/metadata.h>

#include <algorithm>

#include "json_writer.hpp"

using arrow::Status;

struct nb_arrow_file {
    std::shared_ptr<arrow::io::ReadableFile> input;
    std::unique_ptr<parquet::arrow::FileReader> parquet;
    std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed; /* of an NB_ARROW_FILE */
    std::shared_ptr<arrow::RecordBatchReader> batches;          /* of the other two */
    int64_t size_bytes;

    std::shared_ptr<arrow::RecordBatch> batch;
    int batches_read;
    int64_t next_in_batch, rows_read;
    nb::json_writer json;
    std::string fault;
};

/* -- Batches and rows -- */

/* Few enough that the longest rows stay near BATCH_BYTES. The sizes are those of encoded pages, in
 * which a repeated value counts once, so the count has a limit of its own. */
static int64_t batch_rows_for(const parquet::FileMetaData &metadata)
{
    constexpr int64_t BATCH_BYTES = 4 << 20, MAX_BATCH_ROWS = 256;
    int64_t row_bytes = 1;
    for (int i = 0; i < metadata.num_row_groups(); i++) {
        auto group = metadata.RowGroup(i);
        row_bytes = std::max(row_bytes, group->total_byte_size() / std::max(group->num_rows(), 1L));
    }
    return std::clamp(BATCH_BYTES / row_bytes, 1L, MAX_BATCH_ROWS);
}

static Status open_parquet(nb_arrow_file &file)
{
    /* By default a whole row group is read at once, and that may be the whole file. */
    parquet::ReaderProperties pages(arrow::system_memory_pool());
    pages.enable_buffered_stream();
    pages.set_page_checksum_verification(true);
    parquet::arrow::FileReaderBuilder builder;
    ARROW_RETURN_NOT_OK(builder.Open(file.input, pages));

    parquet::ArrowReaderProperties columns(/* use_threads */ false);
    columns.set_pre_buffer(false);
    columns.set_arrow_extensions_enabled(true);
    columns.set_batch_size(batch_rows_for(*builder.raw_reader()->metadata()));
    builder.memory_pool(arrow::system_memory_pool())->properties(columns);
    ARROW_ASSIGN_OR_RAISE(file.parquet, builder.Build());
    return file.parquet->GetRecordBatchReader().Value(&file.batches);
}

static Status open_batches(nb_arrow_file &file, const char *path, nb_arrow_format format)
{
    /* Arrow's own allocator would keep its pages for the rest of the job. */
    auto options = arrow::ipc::IpcReadOptions::Defaults();
    options.memory_pool = arrow::system_memory_pool();
    options.use_threads = false;
    ARROW_ASSIGN_OR_RAISE(file.input, arrow::io::ReadableFile::Open(path, options.memory_pool));
    ARROW_ASSIGN_OR_RAISE(file.size_bytes, file.input->GetSize());
    if (format == NB_PARQUET)
        return open_parquet(file);
    if (format == NB_ARROW_FILE)
        return arrow::ipc::RecordBatchFileReader::Open(file.input, options).Value(&file.indexed);
    return arrow::ipc::RecordBatchStreamReader::Open(file.input, options).Value(&file.batches);
}

/* Leaves no batch at the end. */
static Status read_batch(nb_arrow_file &file)
{
    file.batch = nullptr;
    file.next_in_batch = 0;
    if (file.batches)
        ARROW_RETURN_NOT_OK(file.batches->ReadNext(&file.batch));
    else if (file.batches_read < file.indexed->num_record_batches())
        ARROW_RETURN_NOT_OK(file.indexed->ReadRecordBatch(file.batches_read++).Value(&file.batch));
    /* Arrow's readers trust the offsets in a file. */
    return file.batch ? file.batch->ValidateFull() : Status::OK();
}

/* Parquet's reader may stop without a word at a damaged page. */
static Status check_row_count(const nb_arrow_file &file)
{
    int64_t count = file.parquet ? file.parquet->parquet_reader()->metadata()->num_rows() : 0;
    return file.rows_read >= count ? Status::OK()
                                   : Status::Invalid("it should have ", count, " rows");
}

static Status find_row(nb_arrow_file &file)
{
    while (!file.batch || file.next_in_batch == file.batch->num_rows()) {
        ARROW_RETURN_NOT_OK(read_batch(file));
        if (!file.batch)
            return check_row_count(file);
    }
    return Status::OK();
}

static Status give_row(nb_arrow_file &file, nb_arrow_sink *sink, void *context)
{
    std::string &text = file.json.text;
    text.clear();
    for (int i = 0; i < file.batch->num_columns(); i++) {
        size_t name = text.size();
        file.json.write_string(file.batch->column_name(i));
        size_t value = text.size();
        file.json.write(*file.batch->column(i), file.next_in_batch);
        if (text.size() > file.json.max_bytes)
            return Status::Cancelled("the row is over the limit of ", file.json.max_bytes >> 20,
                                     " MiB; split it");
        sink(context, &text[name], value - name);
        sink(context, &text[value], text.size() - value);
    }
    file.next_in_batch++;
    file.rows_read++;
    return Status::OK();
}

/* -- The interface -- */

/* Arrow reports most faults as a status, but its Parquet reader also throws. */
template <typename Action> static bool attempt(nb_arrow_file &file, Action action)
{
    Status status;
    try {
        status = action();
    } catch (const std::exception &exception) {
        status = Status::Invalid(exception.what());
    }
    if (status.IsCancelled()) /* by us, and not for a fault of the file's format */
        file.fault = status.message();
    else if (!status.ok())
        file.fault = "Arrow cannot read it (" +
                     status.message().substr(0, std::min(status.message().find('\n'), 400UL)) +
                     "); copy or write the file again";
    return status.ok();
}

static nb_arrow_file *open_file(const char *path, nb_arrow_format format, size_t max_row_bytes)
{
    auto *file = new nb_arrow_file();
    file->json.max_bytes = max_row_bytes;
    attempt(*file, [&] { return open_batches(*file, path, format); });
    return file;
}

static void close_file(nb_arrow_file *file)
{
    delete file;
}

static bool read_row(nb_arrow_file *file, nb_arrow_sink *sink, void *context)
{
    return attempt(*file, [&] { return find_row(*file); }) && file->batch &&
           attempt(*file, [&] { return give_row(*file, sink, context); });
}

static const char *fault_of(const nb_arrow_file *file)
{
    return file->fault.empty() ? nullptr : file->fault.c_str();
}

static double fraction_of(const nb_arrow_file *file)
{
    auto share = [](int64_t part, int64_t whole) {
        return (double)part / (double)std::max(whole, 1L);
    };
    if (file->parquet)
        return share(file->rows_read, file->parquet->parquet_reader()->metadata()->num_rows());
    if (file->indexed)
        return share(file->batches_read, file->indexed->num_record_batches());
    return share(file->input->Tell().ValueOr(0), file->size_bytes);
}

extern "C" __attribute__((visibility("default")))
const nb_arrow_module nb_arrow = {open_file, close_file, read_row, fault_of, fraction_of};
