/* Conversions between what users give and what the device reads, each in one pass.
 * cffi reads this file, so it has no # lines. ../../_execute/arrays.py says what they must equal. */

/* A quantized tensor is runs of `run` elements, which take the channels' parameters in turn. */
typedef struct {
    const float *scales;
    const int32_t *zero_points; /* within 2^20 of zero */
    size_t channels, run;
    int bytes, is_signed; /* of a code: 1 or 2 bytes */
    int vectors;          /* whether to use vector instructions; only if aq_has_vectors() */
} aq_coding;

int aq_has_vectors(void);

/* These four give 0 if a value is refused: NaN, or an integer that needs more than 32 bits. */
int aq_quantize(const aq_coding *coding, const void *values, void *codes, size_t count);
int aq_has_no_nan(const void *values, size_t count);
int aq_fits_32_bits(const void *wide, size_t count, int is_signed);
int aq_narrow(const void *wide, void *narrow, size_t count, int is_signed);

void aq_dequantize(const aq_coding *coding, const void *codes, void *values, size_t count);

enum { AQ_FLOAT16, AQ_FLOAT32, AQ_FLOAT64, AQ_INT8, AQ_INT16, AQ_INT32, AQ_INT64,
       AQ_UINT8, AQ_UINT16, AQ_UINT32, AQ_UINT64 };

/* The largest magnitude without masks' values, or NaN. It is negated for floats whose magnitudes
 * differ, and are all zero or over `narrow` times it. It is at least `mask_peak` if any value is a
 * mask's. `vectors` only if aq_has_vectors(). */
double aq_magnitude(const void *values, size_t count, int type, double narrow, double mask_peak,
                    int vectors);

/* Without a coding, the values are only searched for NaN. */
typedef struct { const aq_coding *coding; void *values, *codes; size_t count; } aq_conversion;

/* For a job that is no chain: `before` conversions of inputs, and then `after` of outputs. */
void aq_add_conversions(void *job, const aq_conversion *conversions, int before, int after);

/* float16 as float32. It gives 0 if a value is infinite or NaN, and that value is then wrong. */
int aq_widen(const void *halves, void *values, size_t count, int vectors);

/* The first of the largest logits, and the sum of exp(logit - peak) over all of them. The peak is
 * NaN if a logit is NaN or plus infinity, and minus infinity if none is finite. The sum is then 1. */
typedef struct { size_t index; double peak, sum; } aq_summary;
/* `type` is AQ_FLOAT16 or AQ_FLOAT32. */
aq_summary aq_summarise(const void *logits, size_t count, int type, int vectors);
